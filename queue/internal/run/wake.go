package run

import (
	"sync"

	"github.com/spez/spez/queue/internal/store"
)

// listeners has the address of each running loop of this process, by its channel. It is global
// because sender and receiver need not share a Store.
var listeners sync.Map

// Wake tells this process's receivers of a queue that a message may be due.
func Wake(s *store.Store) {
	woken := s.Address()
	for c, address := range listeners.Range {
		if address == woken {
			signal(c.(chan struct{}))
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
