import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import globals from "globals";
import typescript from "typescript-eslint";

export default defineConfig(
  { ignores: [".release/", "dist/", "gen/", "gantry-data/", "examples/*/gantry/", "examples/python/"] },
  js.configs.recommended,
  { languageOptions: { globals: globals.node }, rules: { eqeqeq: ["error", "smart"] } },
  {
    files: ["**/*.{ts,tsx}"],
    extends: [typescript.configs.recommended],
    languageOptions: { parserOptions: { project: "./tsconfig.lint.json", tsconfigRootDir: import.meta.dirname } },
    rules: {
      "@typescript-eslint/await-thenable": "error",
      "@typescript-eslint/no-floating-promises": "error",
      "@typescript-eslint/no-misused-promises": "error",
      "@typescript-eslint/no-unused-vars": [
        "error",
        { argsIgnorePattern: "^_", varsIgnorePattern: "^_", ignoreRestSiblings: true },
      ],
    },
  },
  {
    files: ["src/console/**/*.{ts,tsx}"],
    languageOptions: { globals: globals.browser, parserOptions: { project: "./src/console/tsconfig.json" } },
  },
  {
    files: ["src/**/*.{ts,tsx}"],
    rules: {
      "@typescript-eslint/explicit-function-return-type": ["error", { allowExpressions: true }],
      "@typescript-eslint/explicit-module-boundary-types": "error",
      "no-restricted-syntax": [
        "error",
        { selector: "PropertyDefinition:not([typeAnnotation])", message: "Give this class field a type." },
        {
          selector:
            "ExportNamedDeclaration > VariableDeclaration > VariableDeclarator" +
            ":not([id.typeAnnotation], [init.type=/^(Literal|TSAsExpression|TSSatisfiesExpression)$/])",
          message: "Give this exported constant a type.",
        },
        {
          selector: ":function > AssignmentPattern.params:not([left.typeAnnotation])",
          message: "Give this parameter a type.",
        },
      ],
    },
  },
);
