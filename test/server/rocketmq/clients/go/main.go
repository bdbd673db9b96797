// Runs the commands of ../../driver.ts with the official Go client.
package main

import (
	"context"
	"encoding/json"
	"os"
	"strconv"
	"sync"
	"time"

	rmq "github.com/apache/rocketmq-clients/golang/v5"
	"github.com/apache/rocketmq-clients/golang/v5/credentials"
	v2 "github.com/apache/rocketmq-clients/golang/v5/protocol/v2"
)

type command struct {
	Call, Max, InvisibleS, TimeoutS               int32
	DeliverAtMs                                   int64
	SQL, Transaction                              bool
	Command, Client, Kind, Endpoints, Key, Secret string
	Topic, Group, Filter, Body, Tag, ID           string
	RecallHandle, Namespace                       string
	Keys                                          []string
	Properties                                    map[string]string
}

type object = map[string]any

type client interface {
	Start() error
	GracefulStop() error
	SetRequestTimeout(time.Duration)
}

var (
	clients, transactions, received sync.Map
	output                          sync.Mutex
	background                      = context.Background()
)

func emit(line object) {
	output.Lock()
	defer output.Unlock()
	_ = json.NewEncoder(os.Stdout).Encode(line)
}

func text(value *string) string {
	if value == nil {
		return ""
	}
	return *value
}

func view(m *rmq.MessageView) object {
	properties := map[string]string{}
	for name, value := range m.GetProperties() {
		properties[name] = value
	}
	return object{"id": m.GetMessageId(), "topic": m.GetTopic(), "body": string(m.GetBody()), "tag": text(m.GetTag()),
		"keys": append([]string{}, m.GetKeys()...), "group": text(m.GetMessageGroup()), "properties": properties,
		"attempt": m.GetDeliveryAttempt()}
}

// TLS stays on, as it is by default.
func build(c command) (client, error) {
	config := &rmq.Config{Endpoint: c.Endpoints, NameSpace: c.Namespace, ConsumerGroup: c.Group,
		Credentials: &credentials.SessionCredentials{AccessKey: c.Key, AccessSecret: c.Secret}}
	subscription := map[string]*rmq.FilterExpression{c.Topic: rmq.NewFilterExpression(c.Filter)}
	if c.SQL {
		subscription[c.Topic] = rmq.NewFilterExpressionWithType(c.Filter, rmq.SQL92)
	}
	check := func(m *rmq.MessageView) rmq.TransactionResolution {
		emit(object{"client": c.Client, "message": view(m)})
		if m.GetProperties()["outcome"] == "commit" {
			return rmq.COMMIT
		}
		return rmq.ROLLBACK
	}
	consume := func(m *rmq.MessageView) rmq.ConsumerResult {
		emit(object{"client": c.Client, "message": view(m)})
		if failures, _ := strconv.Atoi(m.GetProperties()["failures"]); int(m.GetDeliveryAttempt()) <= failures {
			return rmq.FAILURE
		}
		return rmq.SUCCESS
	}
	switch c.Kind {
	case "producer":
		return rmq.NewProducer(config, rmq.WithTopics(c.Topic), rmq.WithTransactionChecker(&rmq.TransactionChecker{Check: check}))
	case "simple":
		return rmq.NewSimpleConsumer(config, rmq.WithSimpleSubscriptionExpressions(subscription), rmq.WithSimpleAwaitDuration(time.Second))
	}
	return rmq.NewPushConsumer(config, rmq.WithPushSubscriptionExpressions(subscription), rmq.WithPushAwaitDuration(5*time.Second),
		rmq.WithPushMessageListener(&rmq.FuncMessageListener{Consume: consume}))
}

func send(producer rmq.Producer, c command) (any, error) {
	message := &rmq.Message{Topic: c.Topic, Body: []byte(c.Body)}
	message.SetKeys(c.Keys...)
	if c.Tag != "" {
		message.SetTag(c.Tag)
	}
	if c.Group != "" {
		message.SetMessageGroup(c.Group)
	}
	if c.DeliverAtMs > 0 {
		message.SetDelayTimestamp(time.UnixMilli(c.DeliverAtMs))
	}
	for name, value := range c.Properties {
		message.AddProperty(name, value)
	}
	var receipts []*rmq.SendReceipt
	var transaction rmq.Transaction
	var err error
	if c.Transaction {
		transaction = producer.BeginTransaction()
		receipts, err = producer.SendWithTransaction(background, message, transaction)
	} else {
		receipts, err = producer.Send(background, message)
	}
	if err != nil {
		return nil, err
	}
	transactions.Store(receipts[0].MessageID, transaction)
	return object{"id": receipts[0].MessageID, "recallHandle": receipts[0].RecallHandle}, nil
}

func receive(consumer rmq.SimpleConsumer, c command) (any, error) {
	messages, err := consumer.Receive(background, c.Max, time.Duration(c.InvisibleS)*time.Second)
	views := []object{}
	// This client reports an empty poll as an error.
	if status, ok := rmq.AsErrRpcStatus(err); ok && status.GetCode() == int32(v2.Code_MESSAGE_NOT_FOUND) {
		return views, nil
	}
	for _, message := range messages {
		received.Store(c.Client+message.GetMessageId(), message)
		views = append(views, view(message))
	}
	return views, err
}

func run(c command) (any, error) {
	opened, _ := clients.Load(c.Client)
	transaction, _ := transactions.Load(c.ID)
	message, _ := received.Load(c.Client + c.ID)
	switch c.Command {
	case "open":
		built, err := build(c)
		if err != nil {
			return nil, err
		}
		built.SetRequestTimeout(time.Duration(c.TimeoutS) * time.Second)
		clients.Store(c.Client, built)
		return nil, built.Start()
	case "send":
		return send(opened.(rmq.Producer), c)
	case "receive":
		return receive(opened.(rmq.SimpleConsumer), c)
	case "recall":
		return opened.(rmq.Producer).Recall(background, c.Topic, c.RecallHandle)
	case "commit":
		return nil, transaction.(rmq.Transaction).Commit()
	case "rollback":
		return nil, transaction.(rmq.Transaction).RollBack()
	case "ack":
		return nil, opened.(rmq.SimpleConsumer).Ack(background, message.(*rmq.MessageView))
	case "change":
		invisible := time.Duration(c.InvisibleS) * time.Second
		return nil, opened.(rmq.SimpleConsumer).ChangeInvisibleDuration(message.(*rmq.MessageView), invisible)
	}
	return nil, opened.(client).GracefulStop()
}

func main() {
	for input := json.NewDecoder(os.Stdin); ; {
		var c command
		if input.Decode(&c) != nil {
			return
		}
		go func() {
			if result, err := run(c); err != nil {
				emit(object{"call": c.Call, "error": err.Error()})
			} else {
				emit(object{"call": c.Call, "result": result})
			}
		}()
	}
}
