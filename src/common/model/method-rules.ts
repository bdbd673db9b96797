/** Reads what the .proto files declare about each method: the right that it needs, its audit name and its effect. */
import { type DescField, type DescMethod, getOption } from "@bufbuild/protobuf";
import { effect_if_set, type MethodRule, MethodRule_Effect, rule } from "../../../gen/gantry/v1/options_pb.js";

/** "read" changes nothing. "repeatable" may be sent again when its outcome is unknown; "once" may not. */
export type CallEffect = "read" | "repeatable" | "once";

interface Effects {
  readonly usual: CallEffect;
  /** The request's fields that give the call another effect when they are set. */
  readonly overrides: readonly { readonly field: DescField; readonly effect: CallEffect }[];
}

/** Reading an option decodes it, which is too slow to do on every call. */
const effectsByMethod = new WeakMap<DescMethod, Effects>();

export function ruleOf(method: DescMethod): MethodRule {
  return getOption(method, rule);
}

/** An effect that is not declared is the most cautious one. */
function effectWord(effect: MethodRule_Effect): CallEffect {
  if (effect === MethodRule_Effect.READ) return "read";
  return effect === MethodRule_Effect.REPEATABLE ? "repeatable" : "once";
}

/** The effect that a call has when this field of its request is set, if that differs from its method's. */
export function effectIfSet(field: DescField): CallEffect | undefined {
  const effect = getOption(field, effect_if_set);
  return effect === MethodRule_Effect.UNSPECIFIED ? undefined : effectWord(effect);
}

function readEffects(method: DescMethod): Effects {
  const overrides = method.input.fields.flatMap((field) => {
    const effect = effectIfSet(field);
    return effect ? [{ field, effect }] : [];
  });
  return { usual: effectWord(ruleOf(method).effect), overrides };
}

function isSet(value: unknown): boolean {
  return Array.isArray(value) ? value.length > 0 : value !== undefined && value !== false;
}

/** The effect of one call. `request` is a message, or the plain object from which one is made. */
export function effectOf(method: DescMethod, request: object): CallEffect {
  let effects = effectsByMethod.get(method);
  if (!effects) effectsByMethod.set(method, (effects = readEffects(method)));
  const override = effects.overrides.find(({ field }) => isSet((request as Record<string, unknown>)[field.localName]));
  return override?.effect ?? effects.usual;
}
