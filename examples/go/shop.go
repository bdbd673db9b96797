// Sends, runs a transaction, and consumes until it is stopped.
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"os"
	"sync"
	"time"

	gantry "shop/gantry/v1"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
)

var producer gantry.ProducerClient
var consumer gantry.ConsumerClient

// Stands for a table in your database, with the transaction's id as its primary key. The first outcome stands.
var outcomes sync.Map

func retry(work func() error) {
	for err := work(); err != nil; err = work() {
		if code := status.Code(err); code != codes.Unavailable && code != codes.DeadlineExceeded {
			log.Fatal(err)
		}
		log.Println("trying again:", err)
		time.Sleep(time.Second)
	}
}

func call[Request, Response any](method func(context.Context, Request, ...grpc.CallOption) (Response, error), request Request) (response Response) {
	retry(func() (err error) {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		response, err = method(ctx, request)
		return err
	})
	return response
}

func send(body string, transaction *gantry.TransactionOptions) string {
	// The idempotency key makes it safe to send again.
	message := &gantry.Message{Body: []byte(body), OrderKey: "order-17", IdempotencyKey: rand.Text()}
	request := &gantry.SendRequest{Topic: "orders", Messages: []*gantry.Message{message}, Transaction: transaction}
	return call(producer.Send, request).Results[0].Id
}

func end(id string, wanted gantry.Outcome) {
	outcome, _ := outcomes.LoadOrStore(id, wanted)
	call(producer.EndTransaction, &gantry.EndTransactionRequest{Id: id, Outcome: outcome.(gantry.Outcome)})
}

func answerCheckBacks() error {
	stream, err := producer.CheckTransactions(context.Background(), &gantry.CheckTransactionsRequest{Group: "checkout"})
	for err == nil {
		var check *gantry.CheckTransactionsResponse
		if check, err = stream.Recv(); check.GetTransaction() != nil {
			end(check.Transaction.Id, gantry.Outcome_OUTCOME_ROLLBACK)
		}
	}
	return err
}

func consume() error {
	stream, err := consumer.Pull(context.Background(), &gantry.PullRequest{Topic: "orders", Group: "billing", MaxMessages: 16})
	for err == nil {
		var response *gantry.PullResponse
		response, err = stream.Recv()
		for _, message := range response.GetMessages() {
			fmt.Println("received", string(message.Body))
			call(consumer.Ack, &gantry.AckRequest{Leases: []string{message.Lease}})
		}
	}
	return err
}

func main() {
	// Keepalive notices a connection that has gone silent.
	connection, err := grpc.NewClient(cmp.Or(os.Getenv("GANTRY_SERVER"), "127.0.0.1:7440"),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second}))
	if err != nil {
		log.Fatal(err)
	}
	producer, consumer = gantry.NewProducerClient(connection), gantry.NewConsumerClient(connection)

	go retry(answerCheckBacks)
	send("placed", nil)
	end(send("paid", &gantry.TransactionOptions{Group: "checkout"}), gantry.Outcome_OUTCOME_COMMIT)
	retry(consume)
}
