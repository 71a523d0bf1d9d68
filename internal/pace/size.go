package pace

import (
	"cmp"
	"sync"
	"time"
)

// Size says how many items of a backlog to put into a commit. A fuller commit spreads its round
// trips over more items, and holds its locks for longer. So it grows only until it takes three
// times as long as the quickest, which is mostly round trips. It is safe for concurrent use.
type Size struct {
	// Least and Most bound the size, which starts at Least. Only [Size.Halve] takes it lower.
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

func (s *Size) bounded() int { return min(cmp.Or(s.n, s.Least), max(s.Most, s.Least)) }

// Halve notes that a commit of n items ran out of time. Several that do so side by side count as one.
func (s *Size) Halve(n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n > 1 {
		s.n = min(s.bounded(), n/2)
	}
}

// Regain notes that a commit of n items got through, which undoes some of a halving.
func (s *Size) Regain(n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.regain(n)
}

func (s *Size) regain(n int) {
	if size := s.bounded(); 2*n >= size && size < s.Least {
		s.n = min(size+size/4+1, s.Least)
	}
}

// Record notes how long a commit of n items took. One that was not half full says too little.
func (s *Size) Record(n int, took, quickest time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if size := s.bounded(); 2*n >= size && size >= s.Least {
		fitting := time.Duration(n) * 2 * quickest / max(took-quickest, 1)
		s.n = max((size+int(min(fitting, time.Duration(3*size))))/2, s.Least)
	}
	s.regain(n)
}
