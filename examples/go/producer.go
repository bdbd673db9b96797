package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"strconv"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	gantry "shop/gantry/v1"
)

// send stores a batch, and returns once it is on disk. The connection retries it, so a message with no idempotency
// key gets a random one. After an error, part of the batch may be stored: only keys of your own make it safe to repeat.
// For speed, put hundreds of messages in a batch, and call it from several goroutines.
func send(ctx context.Context, client gantry.ProducerClient, request *gantry.SendRequest) ([]*gantry.SendResult, error) {
	request, prefix := proto.CloneOf(request), rand.Text()
	for index, message := range request.Messages {
		if message.IdempotencyKey == "" && request.Transaction == nil { // A spare half message is rolled back.
			message.IdempotencyKey = prefix + strconv.Itoa(index)
		}
	}
	response, err := client.Send(ctx, request)
	for index, result := range response.GetResults() {
		if result.Error != nil {
			return nil, fmt.Errorf("message %d: %v", index, result.Error)
		}
	}
	return response.GetResults(), err
}

// Stands for a table in your database, with the transaction's id as its primary key. The first outcome stands.
var outcomes sync.Map

// endTransaction fails a commit if a check-back has rolled the transaction back first. Undo your work then.
func endTransaction(ctx context.Context, client gantry.ProducerClient, id string, wanted gantry.Outcome) error {
	outcome, _ := outcomes.LoadOrStore(id, wanted)
	if wanted == gantry.Outcome_OUTCOME_COMMIT && outcome != wanted {
		return fmt.Errorf("transaction %s was rolled back", id)
	}
	_, err := client.EndTransaction(ctx, &gantry.EndTransactionRequest{Id: id, Outcome: outcome.(gantry.Outcome)})
	return err
}

// answerCheckBacks rolls back each transaction of the group that has no outcome when the broker asks about it.
func answerCheckBacks(stop context.Context, client gantry.ProducerClient, group string) {
	for ; stop.Err() == nil; time.Sleep(time.Second) {
		stream, err := client.CheckTransactions(stop, &gantry.CheckTransactionsRequest{Group: group})
		for err == nil {
			var check *gantry.CheckTransactionsResponse
			if check, err = stream.Recv(); check.GetTransaction() != nil {
				// If this fails, the broker asks again.
				endTransaction(stop, client, check.Transaction.Id, gantry.Outcome_OUTCOME_ROLLBACK)
			}
		}
		if stop.Err() == nil {
			log.Println("reconnecting:", err)
		}
	}
}
