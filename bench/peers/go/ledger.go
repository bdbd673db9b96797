package main

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"log"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

const (
	poolBytes   = 1024 * 1024
	numberBytes = 4
	// Where a JSON body has its number, in hex digits.
	digitsStart, digitsEnd = 7, 15
)

// A ledger makes numbered bodies, random or JSON, and checks each one that comes back.
type ledger struct {
	settings
	sent, received, backlogLeft atomic.Int64
	templates                   [][]byte

	sync.Mutex
	seen                          []bool
	latestOfKey                   []int
	backlogEnd, firstPaced        int
	first, backlogDone, pacedFrom time.Time
	redelivered                   int
	latenciesUs                   []int64
}

func newLedger(s settings) *ledger {
	l := &ledger{settings: s, latestOfKey: make([]int, s.keys)}
	if s.bodies != "" {
		l.templates = bytes.Split(must(os.ReadFile(s.bodies)), []byte("\n"))
		return l
	}
	for range poolBytes / s.bodyBytes {
		template := make([]byte, s.bodyBytes)
		must(rand.Read(template))
		l.templates = append(l.templates, template)
	}
	return l
}

// bodyOf reuses the buffer.
func (l *ledger) bodyOf(number int, buffer []byte) []byte {
	body := append(buffer[:0], l.templates[number%len(l.templates)]...)
	if l.bodies != "" {
		copy(body[digitsStart:], fmt.Sprintf("%08x", number))
	} else {
		binary.LittleEndian.PutUint32(body, uint32(number))
	}
	return body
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
	number, rest := int(binary.LittleEndian.Uint32(body)), numberBytes
	if l.bodies != "" {
		number, rest = int(must(strconv.ParseUint(string(body[digitsStart:digitsEnd]), 16, 32))), digitsEnd
	}
	if number >= int(l.sent.Load()) || !bytes.Equal(body[rest:], l.templates[number%len(l.templates)][rest:]) {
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
