package pace

import (
	"sync"
	"time"
)

// Size says how many items of a backlog to put into a commit. A fuller commit spreads its round
// trips over more items, and holds its locks for longer. So it grows only until it takes three
// times as long as the quickest, which is mostly round trips. It is safe for concurrent use.
type Size struct {
	// Least and Most bound the size, which starts at Least.
	Least, Most int

	mu sync.Mutex
	n  int
}

// Get returns the size.
func (s *Size) Get() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.bounded()
}

func (s *Size) bounded() int { return max(min(s.n, s.Most), s.Least) }

// Record notes how long a commit of n items took. One that was not half full says too little.
func (s *Size) Record(n int, took, quickest time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if size := s.bounded(); 2*n >= size {
		fitting := time.Duration(n) * 2 * quickest / max(took-quickest, 1)
		s.n = (size + int(min(fitting, time.Duration(3*size)))) / 2
	}
}
