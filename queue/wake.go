package queue

import (
	"strings"
	"sync"
)

// sleepers holds a channel for each running receiver of this process. It is
// global because sender and receiver need not share a Queue.
var sleepers = struct {
	sync.Mutex
	byQueue map[string]map[chan struct{}]bool
}{byQueue: map[string]map[chan struct{}]bool{}}

func (q *Queue) address() string { return q.client.DatabaseName() + "/" + strings.ToLower(q.name) }

// wakeReceivers tells this process's receivers that a message may be due.
func (q *Queue) wakeReceivers() {
	sleepers.Lock()
	defer sleepers.Unlock()
	for c := range sleepers.byQueue[q.address()] {
		signal(c)
	}
}

// listen returns a channel that wakeReceivers signals until stop is called.
func (q *Queue) listen() (wake <-chan struct{}, stop func()) {
	c, address := make(chan struct{}, 1), q.address()
	sleepers.Lock()
	defer sleepers.Unlock()
	if sleepers.byQueue[address] == nil {
		sleepers.byQueue[address] = map[chan struct{}]bool{}
	}
	sleepers.byQueue[address][c] = true
	return c, func() {
		sleepers.Lock()
		defer sleepers.Unlock()
		delete(sleepers.byQueue[address], c)
		if len(sleepers.byQueue[address]) == 0 {
			delete(sleepers.byQueue, address)
		}
	}
}

// signal leaves a token in c, which has room for one.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
