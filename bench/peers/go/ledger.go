package main

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"log"
	"sync"
	"sync/atomic"
	"time"
)

const (
	poolBytes   = 1024 * 1024
	numberBytes = 4
)

// A ledger makes numbered, incompressible bodies, and checks each one that comes back.
type ledger struct {
	settings
	sent, received, backlogLeft atomic.Int64
	pool                        []byte

	sync.Mutex
	seen                          []bool
	latestOfKey                   []int
	backlogEnd, firstPaced        int
	first, backlogDone, pacedFrom time.Time
	redelivered                   int
	latenciesUs                   []int64
}

func newLedger(s settings) *ledger {
	l := &ledger{settings: s, pool: make([]byte, poolBytes), latestOfKey: make([]int, s.keys)}
	must(rand.Read(l.pool))
	return l
}

func (l *ledger) template(number int) []byte {
	start := number % (poolBytes / l.bodyBytes) * l.bodyBytes
	return l.pool[start : start+l.bodyBytes]
}

func (l *ledger) fill(body []byte, number int) {
	copy(body, l.template(number))
	binary.LittleEndian.PutUint32(body, uint32(number))
}

func (l *ledger) beginStep() {
	l.Lock()
	defer l.Unlock()
	l.backlogEnd = int(l.sent.Load())
	l.backlogLeft.Store(l.sent.Load() - l.received.Load())
	l.first, l.pacedFrom, l.redelivered, l.latenciesUs = time.Time{}, time.Time{}, 0, []int64{}
}

func (l *ledger) paceFrom(start time.Time) {
	l.Lock()
	defer l.Unlock()
	l.firstPaced, l.pacedFrom = int(l.sent.Load()), start
}

func (l *ledger) due(number int) time.Time {
	return l.pacedFrom.Add(time.Duration((number-l.firstPaced)*1000/l.rate) * time.Millisecond)
}

func (l *ledger) receive(body []byte) {
	number := int(binary.LittleEndian.Uint32(body))
	if number >= int(l.sent.Load()) || !bytes.Equal(body[numberBytes:], l.template(number)[numberBytes:]) {
		log.Fatal("A body came back that was never sent.")
	}
	l.Lock()
	defer l.Unlock()
	for len(l.seen) <= number {
		l.seen = append(l.seen, false)
	}
	if l.seen[number] {
		l.redelivered++
		return
	}
	l.seen[number] = true
	if l.first.IsZero() {
		l.first = time.Now()
	}
	if l.keys > 0 {
		if number < l.latestOfKey[number%l.keys] {
			log.Fatal("A key's messages came out of order.")
		}
		l.latestOfKey[number%l.keys] = number
	}
	if !l.pacedFrom.IsZero() && number >= l.firstPaced {
		l.latenciesUs = append(l.latenciesUs, time.Since(l.due(number)).Microseconds())
	}
	if number < l.backlogEnd && l.backlogLeft.Add(-1) == 0 {
		l.backlogDone = time.Now()
	}
	l.received.Add(1)
}
