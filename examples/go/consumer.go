package main

import (
	"context"
	"sync"

	gantry "shop/gantry/v1"
)

type Handler func(*gantry.ReceivedMessage) error

// consume runs handle for each message, request.Concurrency at a time. An error from handle is a failed attempt.
// After stop, it finishes the messages that it has been sent and returns io.EOF. It never returns nil.
func consume(stop context.Context, client gantry.ConsumerClient, request *gantry.PullRequest, handle Handler) error {
	done, slots := make(chan string, 8192), make(chan bool, request.Concurrency)
	go func() {
		for lease := range done { // All that finished during the last call goes in the next one.
			leases := []string{lease}
			for range len(done) {
				leases = append(leases, <-done)
			}
			settle(client.Ack, &gantry.AckRequest{Leases: leases})
		}
	}()
	for {
		running, waiting := new(sync.WaitGroup), new(sync.Map)
		stream, err := client.Pull(context.Background(), request)
		for reply := new(gantry.PullResponse); err == nil; reply, err = stream.Recv() {
			if leave := (&gantry.ReleaseRequest{Members: reply.Members, EndPull: true}); leave.Members != nil {
				request.MustExist = true // A reconnect must not bring a deleted group back.
				context.AfterFunc(stop, func() { settle(client.Release, leave) })
			}
			for _, lease := range reply.WithdrawnLeases {
				waiting.Delete(lease)
			}
			for _, message := range reply.Messages {
				waiting.Store(message.Lease, true)
				running.Go(func() {
					slots <- true
					if _, isHeld := waiting.LoadAndDelete(message.Lease); isHeld {
						if err := handle(message); err != nil {
							settle(client.Nack, &gantry.NackRequest{Leases: []string{message.Lease}, Error: describe(err)})
						} else {
							done <- message.Lease
						}
					}
					<-slots
				})
			}
		}
		waiting.Clear() // Their leases ended with the stream.
		if running.Wait(); !pauseToReconnect(stop, err) {
			return err
		}
	}
}
