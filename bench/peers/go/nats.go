package main

import (
	"context"
	"fmt"
	"log"
	"sync"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	prefetch         = 65536
	acknowledgeEvery = 512
)

type stream struct {
	socket           *nats.Conn
	consumer         jetstream.Consumer
	acknowledgeEvery int
}

func createStream(address string, s settings) *stream {
	socket := must(nats.Connect(address))
	created := must(must(jetstream.New(socket)).CreateStream(context.Background(), jetstream.StreamConfig{
		Name: s.topic, Subjects: []string{s.topic + ".*"}, Storage: jetstream.FileStorage,
	}))
	policy, every := jetstream.AckAllPolicy, acknowledgeEvery
	if s.acknowledgeEach {
		policy, every = jetstream.AckExplicitPolicy, 1
	}
	return &stream{socket, must(created.CreateConsumer(context.Background(), jetstream.ConsumerConfig{
		Durable: s.topic, AckPolicy: policy, MaxAckPending: -1,
	})), every}
}

// subscribe returns a function that stops consuming, and returns once all that was received is acknowledged.
func (s *stream) subscribe(receive func([]byte)) func() {
	var handling sync.Mutex
	var last jetstream.Msg
	count := 0
	consuming := must(s.consumer.Consume(func(message jetstream.Msg) {
		handling.Lock()
		defer handling.Unlock()
		if count++; count%s.acknowledgeEvery == 0 && last != nil {
			check(last.Ack())
		}
		last = message
		receive(message.Data())
	}, jetstream.PullMaxMessages(prefetch)))
	return func() {
		consuming.Stop()
		handling.Lock()
		defer handling.Unlock()
		check(last.DoubleAck(context.Background()))
	}
}

func (s *stream) close() { s.socket.Close() }

type connection struct {
	socket     *nats.Conn
	jetStream  jetstream.JetStream
	subjects   []string
	hasHeaders bool
	unanswered chan jetstream.PubAckFuture
}

func connect(address string, s settings) *connection {
	window := max(1, s.inFlight/s.connections)
	c := &connection{socket: must(nats.Connect(address)), hasHeaders: s.bodies != "", unanswered: make(chan jetstream.PubAckFuture, window)}
	c.jetStream = must(jetstream.New(c.socket, jetstream.WithPublishAsyncMaxPending(2*window)))
	// Keys are spread over as many subjects as the others have queues, in all their topics.
	for index := range max(1, min(s.keys, s.topics*s.queues)) {
		c.subjects = append(c.subjects, fmt.Sprintf("%s.%d", s.topic, index))
	}
	return c
}

func (c *connection) send(body []byte, number int) {
	if len(c.unanswered) == cap(c.unanswered) {
		c.awaitOldest()
	}
	message := &nats.Msg{Subject: c.subjects[number%len(c.subjects)], Data: body}
	// What goes with a JSON body, as in src/cli/commands/bench/realistic.ts.
	if c.hasHeaders {
		message.Header = nats.Header{
			"tag":    {[]string{"placed", "paid", "shipped", "refunded"}[number%4]},
			"lookup": {fmt.Sprint("order-", number)},
			"region": {[]string{"eu-west", "us-east", "ap-south"}[number%3]},
			"schema": {"order.v2"},
		}
	}
	// A retry would read the body again, after it has been reused.
	c.unanswered <- must(c.jetStream.PublishMsgAsync(message, jetstream.WithRetryAttempts(0)))
}

func (c *connection) awaitOldest() {
	future := <-c.unanswered
	select {
	case <-future.Ok():
	case err := <-future.Err():
		log.Fatal(err)
	}
}

func (c *connection) awaitAcknowledgements() {
	for len(c.unanswered) > 0 {
		c.awaitOldest()
	}
}

func (c *connection) close() { c.socket.Close() }
