package queue

import (
	"errors"
	"sync/atomic"

	"github.com/spez/spez/internal/pace"
)

// commitSize is the most messages that a receiver puts into one commit. A commit
// that runs out of time halves it, and full ones that get through raise it again.
type commitSize struct{ shortfall atomic.Int64 }

func (s *commitSize) get() int { return maxBatch - int(s.shortfall.Load()) }

// record notes how a commit of n messages ended.
func (s *commitSize) record(n int, err error) {
	switch size := s.get(); {
	case errors.Is(err, pace.ErrTimedOut) && n > 1:
		s.shortfall.Store(int64(maxBatch - min(size, n/2)))
	case err == nil && n >= size:
		s.shortfall.Store(int64(max(maxBatch-size-size/4-1, 0)))
	}
}
