package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	rocketmq "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

// Each gets a topic's name that nothing else uses.
var scenarios = map[string]func(topic string) any{
	"fields": fields, "sendModes": sendModes, "compressed": compressed, "delayLevel": delayLevel,
	"transactions": transactions, "requestReply": requestReply, "orderly": orderly, "deadLetter": deadLetter,
	"tagFilter": filtered(consumer.TAG, "red || blue"), "sqlFilter": filtered(consumer.SQL92, "amount BETWEEN 2 AND 8"),
	"broadcast": broadcast, "rebalance": rebalance, "pull": pull, "namespaces": namespaces,
}

func fields(topic string) any {
	outgoing := message(topic, "größe 🙂").WithTag("paid").WithKeys([]string{"invoice-81", "customer-7"})
	outgoing.WithProperty("region", "zürich")
	outgoing.Flag = 42
	sent := must(newProducer(topic).SendSync(ctx, outgoing))
	in := listen(topic)
	// A send that was slow to be answered may have been stored twice.
	isAtItsPlace := func(got *primitive.MessageExt) bool {
		return got.Queue.QueueId == sent.MessageQueue.QueueId && got.QueueOffset == sent.QueueOffset
	}
	until(func() bool { return slices.ContainsFunc(in.all(), isAtItsPlace) }, func() any { return in.all() })
	got := in.all()[0]
	return object{
		"message":   []any{got.GetTags(), strings.TrimSpace(got.GetKeys()), got.GetProperty("region"), got.Flag, got.ReconsumeTimes},
		"id":        sent.MsgID,
		"sameId":    got.MsgId == sent.MsgID,
		"sameTopic": got.Topic == topic,
		"orderKey":  got.GetShardingKey(),
	}
}

func sendModes(topic string) any {
	sender := send(topic, "sync")
	answered := make(chan error, 1)
	check(sender.SendAsync(ctx, func(_ context.Context, _ *primitive.SendResult, err error) { answered <- err }, message(topic, "async")))
	check(<-answered)
	check(sender.SendOneWay(ctx, message(topic, "one-way")))
	must(sender.SendSync(ctx, message(topic, "batch-1"), message(topic, "batch-2")))
	return sorted(listen(topic).await(5))
}

func compressed(topic string) any {
	body := strings.Repeat("0123456789", 20_000)
	send(topic, body)
	return listen(topic).await(1)[0] == body
}

func delayLevel(topic string) any {
	sender, before := newProducer(topic), time.Now()
	for _, level := range []int{18, 2} {
		must(sender.SendSync(ctx, message(topic, fmt.Sprint("level-", level)).WithDelayTimeLevel(level)))
	}
	return object{"bodies": listen(topic).await(1), "waited": time.Since(before) >= 5*time.Second}
}

// A body says what the local transaction answers, and then what a check-back does.
type outcomes struct{ checked inbox }

func outcome(body []byte) primitive.LocalTransactionState {
	if strings.HasSuffix(string(body), "commit") {
		return primitive.CommitMessageState
	}
	return primitive.RollbackMessageState
}

func (*outcomes) ExecuteLocalTransaction(half *primitive.Message) primitive.LocalTransactionState {
	if strings.HasPrefix(string(half.Body), "unknown") {
		return primitive.UnknowState
	}
	return outcome(half.Body)
}

func (listener *outcomes) CheckLocalTransaction(half *primitive.MessageExt) primitive.LocalTransactionState {
	if strings.HasPrefix(string(half.Body), "unknown") {
		listener.checked.add(half)
	}
	return outcome(half.Body)
}

func transactions(topic string) any {
	plain, listener := send(topic, "first"), &outcomes{}
	sender := must(rocketmq.NewTransactionProducer(listener, producerOptions(topic+"-halves")...))
	check(sender.Start())
	for _, body := range []string{"rollback", "commit", "unknown-rollback", "unknown-commit"} {
		must(sender.SendMessageInTransaction(ctx, message(topic, body)))
	}
	in := listen(topic)
	checked := sorted(listener.checked.await(2))
	in.await(3)
	must(plain.SendSync(ctx, message(topic, "last")))
	return object{"bodies": sorted(in.await(4)), "checked": checked}
}

func requestReply(topic string) any {
	replier := send(topic, "first")
	subscribe(topic, consumer.MessageSelector{}, func(request *primitive.MessageExt) consumer.ConsumeResult {
		if string(request.Body) != "first" {
			// CreateReplyMessage drops the body that it is given.
			reply := must(consumer.CreateReplyMessage(request, nil))
			reply.Body = append([]byte("re: "), request.Body...)
			must(replier.SendSync(ctx, reply))
		}
		return consumer.ConsumeSuccess
	})
	return string(must(newProducer(topic).Request(ctx, 90*time.Second, message(topic, "ping"))).Body)
}

func orderly(topic string) any {
	send(topic, "0", "1", "2", "3", "4")
	var failed atomic.Bool
	done := &inbox{}
	subscribe(topic, consumer.MessageSelector{}, func(got *primitive.MessageExt) consumer.ConsumeResult {
		if string(got.Body) == "2" && !failed.Swap(true) {
			return consumer.SuspendCurrentQueueAMoment
		}
		done.add(got)
		return consumer.ConsumeSuccess
	}, consumer.WithConsumerOrder(true))
	return done.await(5)
}

func deadLetter(topic string) any {
	send(topic, "poison")
	fail := func(*primitive.MessageExt) consumer.ConsumeResult { return consumer.ConsumeRetryLater }
	in := subscribe(topic, consumer.MessageSelector{}, fail, consumer.WithMaxReconsumeTimes(2))
	attempts := func() (times []int32) {
		for _, got := range in.all() {
			times = append(times, got.ReconsumeTimes)
		}
		return slices.Compact(times)
	}
	until(func() bool { return slices.Contains(attempts(), 2) }, func() any { return attempts() })
	return attempts()
}

func filtered(kind consumer.ExpressionType, expression string) func(string) any {
	return func(topic string) any {
		sender := newProducer(topic)
		for _, body := range []string{"red 1", "green 5", "blue 9", "red 7"} {
			tag, amount, _ := strings.Cut(body, " ")
			outgoing := message(topic, body).WithTag(tag)
			outgoing.WithProperty("amount", amount)
			must(sender.SendSync(ctx, outgoing))
		}
		in := subscribe(topic, consumer.MessageSelector{Type: kind, Expression: expression}, succeed, consumer.WithConsumerOrder(true))
		until(func() bool { return slices.Contains(in.bodies(), "red 7") }, func() any { return in.bodies() })
		return in.bodies()
	}
}

func broadcast(topic string) any {
	send(topic, "a", "b")
	everyone := consumer.WithConsumerModel(consumer.BroadCasting)
	return [][]string{sorted(listen(topic, everyone).await(2)), sorted(listen(topic, everyone).await(2))}
}

// Sends to the queues in turn, until both members have had some, and then until the one that stays has had a whole round.
func rebalance(topic string) any {
	sender, count := newProducer(topic, producer.WithQueueSelector(producer.NewRoundRobinQueueSelector())), 0
	round := func() (bodies []string) {
		for range [8]int{} {
			count++
			bodies = append(bodies, fmt.Sprint(count))
			must(sender.SendSync(ctx, message(topic, fmt.Sprint(count))))
		}
		return bodies
	}
	round()
	stays, leaves := listen(topic), listen(topic)
	state := func() any { return [][]string{stays.bodies(), leaves.bodies()} }
	until(func() bool { return len(round()) > 0 && len(stays.bodies()) > 0 && len(leaves.bodies()) > 0 }, state)
	check(leaves.consumer.Shutdown())
	round()
	until(func() bool { return len(slices.Compact(sorted(append(stays.bodies(), leaves.bodies()...)))) == count }, state)
	return "shared, then taken over"
}

func pull(topic string) any {
	sent := must(send(topic, "0", "1").SendSync(ctx, message(topic, "2")))
	puller := must(rocketmq.NewPullConsumer(consumerOptions(topic)...))
	check(puller.Subscribe(topic, consumer.MessageSelector{}))
	check(puller.Start())
	polled, from := &inbox{}, &inbox{}
	until(func() bool {
		if request, err := puller.Poll(ctx, 200*time.Millisecond); err == nil {
			polled.add(request.GetMsgList()...)
			puller.ACK(ctx, request, consumer.ConsumeSuccess)
		}
		return len(polled.bodies()) == 3
	}, func() any { return polled.bodies() })
	from.add(must(puller.PullFrom(ctx, sent.MessageQueue, sent.QueueOffset, 32)).GetMessageExts()...)
	return [][]string{sorted(polled.bodies()), from.bodies()}
}

func namespaces(topic string) any {
	for _, namespace := range []string{"east", "west"} {
		must(newProducer(topic, producer.WithNamespace(namespace)).SendSync(ctx, message(topic, namespace)))
	}
	return [][]string{listen(topic, consumer.WithNamespace("west")).await(1), listen(topic, consumer.WithNamespace("east")).await(1)}
}
