package main

import (
	"context"
	"log"
	"sync"
	"time"

	gantry "shop/gantry/v1"
)

type Handler func(*gantry.ReceivedMessage) error

// consume runs handle for each message, request.Concurrency at a time. An error from handle is a failed attempt.
// After stop, it finishes the messages that it has been sent and returns io.EOF. It never returns nil.
func consume(stop context.Context, client gantry.ConsumerClient, request *gantry.PullRequest, handle Handler) error {
	ctx, done, slots := context.Background(), make(chan string, 8192), make(chan bool, request.Concurrency)
	go acknowledge(client, done)
	for ; ; time.Sleep(time.Second) {
		var running sync.WaitGroup
		stream, err := client.Pull(ctx, request)
		for err == nil {
			var response *gantry.PullResponse
			if response, err = stream.Recv(); response.GetMembers() != nil {
				request.MustExist = true // A reconnect must not bring a deleted group back.
				leave := &gantry.ReleaseRequest{Members: response.Members, EndPull: true}
				context.AfterFunc(stop, func() { client.Release(ctx, leave) })
			}
			for _, message := range response.GetMessages() {
				slots <- true
				running.Go(func() {
					if err := handle(message); err != nil {
						client.Nack(ctx, &gantry.NackRequest{Leases: []string{message.Lease}, Error: err.Error()})
					} else {
						done <- message.Lease
					}
					<-slots
				})
			}
		}
		running.Wait() // The next pull may bring the same order keys.
		if stop.Err() != nil || !isPassing(err) {
			return err
		}
		log.Println("reconnecting:", err)
	}
}

// acknowledge sends all that finished during the last call in the next one.
func acknowledge(client gantry.ConsumerClient, done chan string) {
	for lease := range done {
		leases := []string{lease}
		for range len(done) {
			leases = append(leases, <-done)
		}
		client.Ack(context.Background(), &gantry.AckRequest{Leases: leases})
	}
}
