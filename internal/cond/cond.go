// Package cond has a condition variable that can be waited for in a select.
package cond

// Signal tells waiters that a condition may have changed. Its owner guards it with
// the lock that guards the condition. The zero value is ready for use.
type Signal struct{ ch chan struct{} }

// Next returns a channel that the next Raise closes.
func (s *Signal) Next() <-chan struct{} {
	if s.ch == nil {
		s.ch = make(chan struct{})
	}
	return s.ch
}

// Raise wakes all waiters.
func (s *Signal) Raise() {
	if s.ch != nil {
		close(s.ch)
		s.ch = nil
	}
}
