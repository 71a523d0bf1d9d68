package poller

// signal is a condition variable that can be waited for in a select. Its owner
// guards it with the lock that guards the condition.
type signal struct{ ch chan struct{} }

// next returns a channel that the next raise closes.
func (s *signal) next() <-chan struct{} {
	if s.ch == nil {
		s.ch = make(chan struct{})
	}
	return s.ch
}

func (s *signal) raise() {
	if s.ch != nil {
		close(s.ch)
		s.ch = nil
	}
}
