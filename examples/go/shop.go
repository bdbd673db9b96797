// Sends, runs a transaction, and consumes until it is stopped.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os/signal"
	"syscall"
	"time"

	gantry "shop/gantry/v1"
)

func bill(message *gantry.ReceivedMessage) error {
	if len(message.Body) == 0 {
		return errors.New("the order is empty")
	}
	fmt.Println("received", string(message.Body))
	time.Sleep(time.Second) // Stands for your work.
	return nil
}

func order(body string) *gantry.SendRequest {
	message := &gantry.Message{Body: []byte(body), OrderKey: "order-17"}
	return &gantry.SendRequest{Topic: "orders", Messages: []*gantry.Message{message}}
}

func placeAndPay(ctx context.Context, producer gantry.ProducerClient) error {
	if _, err := send(ctx, producer, order("placed")); err != nil {
		return err
	}
	half := order("paid")
	half.Transaction = &gantry.TransactionOptions{Group: "checkout"}
	results, err := send(ctx, producer, half)
	if err != nil {
		return err
	}
	return endTransaction(ctx, producer, results[0].Id, gantry.Outcome_OUTCOME_COMMIT)
}

func main() {
	stop, _ := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	connection, err := connect()
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()

	producer := gantry.NewProducerClient(connection)
	go answerCheckBacks(stop, producer, "checkout")
	if err := placeAndPay(stop, producer); err != nil {
		log.Fatal(err)
	}

	request := &gantry.PullRequest{Topic: "orders", Group: "billing", Concurrency: 32, MaxMessages: 8192, RenewLeases: true}
	if err := consume(stop, gantry.NewConsumerClient(connection), request, bill); stop.Err() == nil {
		log.Fatal(err)
	}
}
