// Takes the place of examples/go/shop.go, and consumes with that example's code. ../features.ts describes a job.
package main

import (
	"bufio"
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	gantry "shop/gantry/v1"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

type bearer string

func (token bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "Bearer " + string(token)}, nil
}

func (bearer) RequireTransportSecurity() bool { return true }

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	options := []grpc.DialOption{grpc.WithTransportCredentials(insecure.NewCredentials())}
	if len(os.Args) > 2 {
		tls := must(credentials.NewClientTLSFromFile(os.Args[2], ""))
		options = []grpc.DialOption{grpc.WithTransportCredentials(tls), grpc.WithPerRPCCredentials(bearer(os.Args[3]))}
	}
	connection := must(grpc.NewClient(os.Args[1], options...))
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		job := map[string]string{}
		for _, word := range strings.Fields(input.Text()) {
			name, value, _ := strings.Cut(word, "=")
			job[name] = value
		}
		start := time.Now()
		done := run(connection, job)
		fmt.Printf("{\"messages\":%d,\"seconds\":%f}\n", done, time.Since(start).Seconds())
	}
}

func run(connection *grpc.ClientConn, job map[string]string) int64 {
	number := func(name string) int64 { return int64(must(strconv.Atoi(job[name]))) }
	ctx, topic, batch, count, body := context.Background(), job["topic"], number("batch"), number("count"), make([]byte, number("bodyBytes"))
	producer, consumer := gantry.NewProducerClient(connection), gantry.NewConsumerClient(connection)
	over, end := context.WithCancel(ctx)
	defer end()
	// From the first message, so that even a short job moves one.
	startTimer := sync.OnceFunc(func() { time.AfterFunc(time.Duration(number("ms"))*time.Millisecond, end) })
	var begun, done atomic.Int64

	repeat := func(call func(first int64)) {
		var callers sync.WaitGroup
		for range number("callers") {
			callers.Go(func() {
				for first := begun.Add(batch) - batch; first < count && over.Err() == nil; first = begun.Add(batch) - batch {
					call(first)
					done.Add(batch)
					startTimer()
				}
			})
		}
		callers.Wait()
	}
	store := func(first int64, transaction *gantry.TransactionOptions) string {
		request := &gantry.SendRequest{Topic: topic, Transaction: transaction}
		for index := range batch {
			message := &gantry.Message{Body: body}
			switch job["field"] {
			case "orderKey":
				message.OrderKey = fmt.Sprint("key-", (first+index)%10000)
			case "idempotencyKey":
				message.IdempotencyKey = rand.Text()
			case "delay":
				message.DelayMs = 3600000
			}
			request.Messages = append(request.Messages, message)
		}
		return must(producer.Send(ctx, request)).Results[0].Id
	}
	received := func(message *gantry.ReceivedMessage) {
		if len(message.Body) != len(body) {
			log.Fatal("A body came back with another size.")
		}
		if startTimer(); done.Add(1) == count {
			end()
		}
	}

	switch job["operation"] {
	case "send":
		repeat(func(first int64) { store(first, nil) })
	case "transaction":
		repeat(func(first int64) {
			id := store(first, &gantry.TransactionOptions{Group: "bench"})
			must(producer.EndTransaction(ctx, &gantry.EndTransactionRequest{Id: id, Outcome: gantry.Outcome_OUTCOME_COMMIT}))
		})
	case "cancel":
		repeat(func(first int64) {
			must(producer.CancelDelayed(ctx, &gantry.CancelDelayedRequest{Topic: topic, Id: store(first, nil)}))
		})
	case "find":
		repeat(func(first int64) {
			by := &gantry.FindMessagesRequest_LookupKey{LookupKey: fmt.Sprint("key-", first)}
			if len(must(gantry.NewAdminClient(connection).FindMessages(ctx, &gantry.FindMessagesRequest{Topic: topic, By: by})).Messages) == 0 {
				log.Fatal("A key was not found.")
			}
		})
	case "read":
		for stream := must(consumer.Read(over, &gantry.ReadRequest{Topic: topic})); over.Err() == nil; {
			response, _ := stream.Recv()
			for _, message := range response.GetMessages() {
				received(message)
			}
		}
	default:
		request := &gantry.PullRequest{Topic: topic, Group: job["group"], Concurrency: 64, MaxMessages: 8192, RenewLeases: true}
		err := consume(over, consumer, request, func(message *gantry.ReceivedMessage) error {
			if received(message); job["operation"] == "fail" {
				return os.ErrInvalid
			}
			return nil
		})
		if over.Err() == nil {
			log.Fatal(err)
		}
	}
	return done.Load()
}
