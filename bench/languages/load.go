// Takes the place of examples/go/shop.go. main.ts explains the arguments.
package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"log"
	random "math/rand/v2"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	gantry "shop/gantry/v1"
)

func main() {
	topic := os.Args[1]
	number := func(index int) int { value, _ := strconv.Atoi(os.Args[index]); return value }
	senders, batches, batchSize, body := number(2), number(3), number(4), make([]byte, number(5))
	orderKeys := number(7)
	connection, err := connect()
	if err != nil {
		log.Fatal(err)
	}
	for range number(6) {
		fmt.Println("start")
		var sending sync.WaitGroup
		for range senders {
			sending.Go(func() {
				for range batches {
					request := &gantry.SendRequest{Topic: topic}
					for range batchSize {
						message := &gantry.Message{Body: body}
						if orderKeys > 0 {
							message.OrderKey, message.IdempotencyKey = strconv.Itoa(random.N(orderKeys)), rand.Text()
						}
						request.Messages = append(request.Messages, message)
					}
					if _, err := send(context.Background(), gantry.NewProducerClient(connection), request); err != nil {
						log.Fatal(err)
					}
				}
			})
		}
		sending.Wait()
		fmt.Println("sent")

		stop, cancel := context.WithCancel(context.Background())
		var handled atomic.Int64
		request := &gantry.PullRequest{Topic: topic, Group: "bench", Concurrency: 32, MaxMessages: 8192, RenewLeases: true}
		err = consume(stop, gantry.NewConsumerClient(connection), request, func(*gantry.ReceivedMessage) error {
			if handled.Add(1) == int64(senders*batches*batchSize) {
				cancel()
			}
			return nil
		})
		if stop.Err() == nil {
			log.Fatal(err)
		}
		fmt.Println("consumed")
	}
	time.Sleep(time.Hour)
}
