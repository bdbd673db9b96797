// The steps of ../driver.ts, for NATS JetStream's Go client. The argument is the server's address.
package main

import (
	"bufio"
	"encoding/json"
	"log"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"
)

const probes = 64

type settings struct {
	topic, bodies                                                string
	queues, bodyBytes, keys, inFlight, connections, rate, topics int
	acknowledgeEach                                              bool
}

type load struct {
	*ledger
	stream  *stream
	senders []*connection
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func parseSettings(words []string) settings {
	fields := map[string]string{"topics": "1"}
	for _, word := range words {
		name, value, _ := strings.Cut(word, "=")
		fields[name] = value
	}
	number := func(name string) int { return must(strconv.Atoi(fields[name])) }
	return settings{
		fields["topic"], fields["bodies"], number("queues"), number("bodyBytes"), number("keys"),
		number("inFlight"), number("connections"), number("rate"), number("topics"), fields["acknowledgeEach"] == "true",
	}
}

func main() {
	log.SetFlags(0)
	var current *load
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		words := strings.Fields(input.Text())
		reply := map[string]any{}
		switch words[0] {
		case "open":
			s := parseSettings(words[1:])
			current = &load{ledger: newLedger(s), stream: createStream(os.Args[1], s)}
			for range s.connections {
				current.senders = append(current.senders, connect(os.Args[1], s))
			}
		case "close":
			for _, sender := range current.senders {
				sender.close()
			}
			current.stream.close()
		default:
			reply = current.step(words[0], must(strconv.Atoi(words[1])), must(strconv.Atoi(words[2])))
		}
		check(json.NewEncoder(os.Stdout).Encode(reply))
	}
}

func (l *load) step(name string, ms, messagesMax int) map[string]any {
	l.beginStep()
	backlog, consumes := l.backlogLeft.Load(), name != "send"
	var settle func()
	if consumes {
		settle = l.stream.subscribe(l.receive)
	}
	if name == "both" {
		end := l.sent.Load() + probes
		l.send(func() bool { return l.sent.Load() < end }, false)
		l.awaitAll()
	}

	first, start, paced := l.sent.Load(), time.Now(), l.rate > 0 && consumes
	count := func() int { return int(l.sent.Load() - first) }
	if paced {
		l.paceFrom(start)
	}
	switch {
	case name == "catch-up":
		l.send(func() bool { return l.backlogLeft.Load() > 0 }, paced)
	case paced:
		l.send(func() bool { return count() < l.rate*ms/1000 }, true)
	case name != "consume":
		inTime := func() bool { return count() == 0 || time.Since(start).Milliseconds() < int64(ms) }
		l.send(func() bool { return count() < messagesMax && inTime() }, false)
	}
	if consumes {
		l.awaitAll()
		settle()
	}

	l.Lock()
	defer l.Unlock()
	messages, elapsed := int64(count()), time.Since(start)
	switch name {
	case "consume":
		messages, elapsed = backlog, time.Since(l.first)
	case "catch-up":
		messages, elapsed = backlog, l.backlogDone.Sub(l.first)
	}
	return map[string]any{
		"messages": messages, "seconds": elapsed.Seconds(), "redelivered": l.redelivered, "latenciesUs": l.latenciesUs,
	}
}

func (l *load) awaitAll() {
	for l.received.Load() < l.sent.Load() {
		time.Sleep(time.Millisecond)
	}
}

// send returns once every send is acknowledged.
func (l *load) send(more func() bool, paced bool) {
	var senders sync.WaitGroup
	for _, sender := range l.senders {
		senders.Go(func() {
			var body []byte
			for more() {
				number := int(l.sent.Add(1) - 1)
				if paced {
					time.Sleep(time.Until(l.due(number)))
				}
				body = l.bodyOf(number, body)
				sender.send(body, number)
			}
			sender.awaitAcknowledgements()
		})
	}
	senders.Wait()
}
