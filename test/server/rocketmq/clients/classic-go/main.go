// Runs scenarios side by side with the classic Go client, and prints a line of JSON for each: what it saw, or its error.
// The first argument is a name server's address, and any others choose among the scenarios. The clients sign if
// ACCESS_KEY and SECRET_KEY are set.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	rocketmq "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	"github.com/apache/rocketmq-client-go/v2/rlog"
)

type object = map[string]any

var (
	ctx         = context.Background()
	credentials = primitive.Credentials{AccessKey: os.Getenv("ACCESS_KEY"), SecretKey: os.Getenv("SECRET_KEY")}
	instances   atomic.Int32
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func until(condition func() bool, state func() any) {
	seconds, err := strconv.Atoi(os.Getenv("PATIENCE_S"))
	if err != nil {
		seconds = 120
	}
	for end := time.Now().Add(time.Duration(seconds) * time.Second); !condition(); time.Sleep(200 * time.Millisecond) {
		if time.Now().After(end) {
			panic(fmt.Sprint("Gave up waiting, at ", state()))
		}
	}
}

// Each client has a connection of its own.
func instance() string {
	return fmt.Sprint(os.Getpid(), "-", instances.Add(1))
}

func producerOptions(group string, more ...producer.Option) []producer.Option {
	return append([]producer.Option{
		producer.WithNameServer([]string{os.Args[1]}),
		producer.WithGroupName(group),
		producer.WithInstanceName(instance()),
		producer.WithCredentials(credentials),
		producer.WithSendMsgTimeout(30 * time.Second),
		producer.WithQueueSelector(producer.NewHashQueueSelector()),
	}, more...)
}

func newProducer(group string, more ...producer.Option) rocketmq.Producer {
	sender := must(rocketmq.NewProducer(producerOptions(group, more...)...))
	check(sender.Start())
	return sender
}

// All of a topic's messages go to one queue, unless they get another sharding key.
func message(topic, body string) *primitive.Message {
	return primitive.NewMessage(topic, []byte(body)).WithShardingKey("one")
}

// The first send creates the topic, without which a consumer does not start.
func send(topic string, bodies ...string) rocketmq.Producer {
	sender := newProducer(topic)
	for _, body := range bodies {
		must(sender.SendSync(ctx, message(topic, body)))
	}
	return sender
}

func consumerOptions(group string, more ...consumer.Option) []consumer.Option {
	return append([]consumer.Option{
		consumer.WithNameServer([]string{os.Args[1]}),
		consumer.WithGroupName(group),
		consumer.WithInstance(instance()),
		consumer.WithCredentials(credentials),
		consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset),
		consumer.WithConsumeGoroutineNums(1),
	}, more...)
}

// An inbox holds what a consumer was given. Delivery is at least once, so its lists leave out repeats.
type inbox struct {
	sync.Mutex
	messages []*primitive.MessageExt
	consumer rocketmq.PushConsumer
}

func (in *inbox) add(messages ...*primitive.MessageExt) {
	in.Lock()
	defer in.Unlock()
	in.messages = append(in.messages, messages...)
}

func (in *inbox) all() []*primitive.MessageExt {
	in.Lock()
	defer in.Unlock()
	return slices.Clone(in.messages)
}

func (in *inbox) bodies() []string {
	bodies := []string{}
	for _, got := range in.all() {
		if !slices.Contains(bodies, string(got.Body)) {
			bodies = append(bodies, string(got.Body))
		}
	}
	return bodies
}

func (in *inbox) await(count int) []string {
	until(func() bool { return len(in.bodies()) >= count }, func() any { return in.bodies() })
	return in.bodies()
}

func sorted(texts []string) []string {
	slices.Sort(texts)
	return texts
}

type handler func(*primitive.MessageExt) consumer.ConsumeResult

func succeed(*primitive.MessageExt) consumer.ConsumeResult { return consumer.ConsumeSuccess }

// The group has the topic's name. A message that does not succeed comes back after a second.
func subscribe(topic string, selector consumer.MessageSelector, handle handler, more ...consumer.Option) *inbox {
	in := &inbox{consumer: must(rocketmq.NewPushConsumer(consumerOptions(topic, more...)...))}
	check(in.consumer.Subscribe(topic, selector, func(ctx context.Context, messages ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
		in.add(messages[0])
		if concurrent, ok := primitive.GetConcurrentlyCtx(ctx); ok {
			concurrent.DelayLevelWhenNextConsume = 1
		}
		return handle(messages[0]), nil
	}))
	check(in.consumer.Start())
	return in
}

func listen(topic string, more ...consumer.Option) *inbox {
	return subscribe(topic, consumer.MessageSelector{}, succeed, more...)
}

// The client has some short timeouts that cannot be raised. A scenario that meets one starts again, on a new topic.
var shortTimeout = regexp.MustCompile(`request timeout|deadline exceeded|route info not found`)

func outcomeOf(name string, scenario func(string) any, tries int) (line object) {
	topic := fmt.Sprint(name, "-", os.Getpid(), "-", tries)
	defer func() {
		if failure := recover(); failure != nil {
			line = object{"scenario": name, "topic": topic, "error": fmt.Sprint(failure)}
			if tries > 1 && shortTimeout.MatchString(fmt.Sprint(failure)) {
				line = outcomeOf(name, scenario, tries-1)
			}
		}
	}()
	return object{"scenario": name, "topic": topic, "saw": scenario(topic)}
}

func main() {
	rlog.SetLogLevel("fatal")
	var running sync.WaitGroup
	for name, scenario := range scenarios {
		if len(os.Args) > 2 && !slices.Contains(os.Args[2:], name) {
			continue
		}
		running.Add(1)
		go func(name string, scenario func(string) any) {
			defer running.Done()
			fmt.Println(string(must(json.Marshal(outcomeOf(name, scenario, 3)))))
		}(name, scenario)
	}
	running.Wait()
	// Clients commit in the background, so they stay until the input ends.
	must(io.ReadAll(os.Stdin))
}
