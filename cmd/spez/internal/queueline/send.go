package queueline

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/spez/spez/queue"
)

// Input is sent in commits of this size, so a smaller file goes all or none. A
// pipe that stays open has its lines sent after commitWait.
const (
	commitMessages = 1000
	commitBytes    = 32 << 20
	commitWait     = time.Second
)

// unsureError is a commit whose outcome is unknown.
type unsureError struct{ error }

type result struct {
	Key      string `json:"key"`
	New      bool   `json:"new"`
	Replaced bool   `json:"replaced,omitempty"`
}

// Sender sends lines to a queue, in order.
type Sender struct {
	Queue *queue.Queue
	// Sent counts the messages that are in the queue. It may be read meanwhile.
	Sent atomic.Int64
	// Skipped and Replaced count the lines whose key was taken. Those that were replaced count as sent too.
	Skipped, Replaced atomic.Int64
	// Keys, if set, gets a line for each message once it has committed.
	Keys io.Writer

	sentLine int // the last line that was sent
	batch    []queue.Message
	lineOf   map[string]int // the batch's keys
	bytes    int
	lastLine int // of the batch
}

// Send sends all of r, unless ctx ends first. Its error says which lines were
// sent, so that the rest can be.
func (s *Sender) Send(ctx context.Context, r io.Reader) error {
	err := s.copy(ctx, r)
	switch _, unsure := errors.AsType[unsureError](err); {
	case err == nil || unsure:
		return err
	case s.sentLine == 0:
		return fmt.Errorf("%w\nno message was sent", err)
	}
	return fmt.Errorf("%w\nthe %d messages up to line %d were sent; the rest were not", err, s.Sent.Load(), s.sentLine)
}

func (s *Sender) copy(ctx context.Context, r io.Reader) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var readErr error
	inputs := make(chan Input)
	// A read cannot be interrupted, so this goroutine may outlive the call.
	go func() {
		defer close(inputs)
		for in, err := range Read(r) {
			if readErr = err; err != nil {
				return
			}
			select {
			case inputs <- in:
			case <-ctx.Done():
				readErr = ctx.Err()
				return
			}
		}
	}()
	var overdue <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-overdue:
		case in, ok := <-inputs:
			if !ok {
				if readErr != nil {
					return readErr
				}
				return s.commit(ctx)
			}
			if first, repeat := s.lineOf[in.Key]; repeat && in.Key != "" && in.IfExists != queue.IfExistsSkip && in.IfExists != queue.IfExistsReplace {
				return fmt.Errorf("line %d repeats the key of line %d: give each message its own, or none", in.Line, first)
			}
			if s.add(in); len(s.batch) == 1 {
				overdue = time.After(commitWait)
			}
			if len(s.batch) < commitMessages && s.bytes < commitBytes {
				continue
			}
		}
		if err := s.commit(ctx); err != nil {
			return err
		}
	}
}

func (s *Sender) add(in Input) {
	if s.lineOf == nil {
		s.lineOf = map[string]int{}
	}
	s.lineOf[in.Key] = in.Line
	s.batch, s.lastLine = append(s.batch, in.Message), in.Line
	s.bytes += len(in.Key) + len(in.Group) + len(in.Payload) + 6*(len(in.Kind)+len(in.Tenant))
	for name, value := range in.Attributes {
		s.bytes += 6 * (len(name) + len(value) + 1) // the most that they take as JSON
	}
}

func (s *Sender) commit(ctx context.Context) error {
	if len(s.batch) == 0 {
		return nil
	}
	// A stop waits for the commit, so that its outcome is known.
	results, err := s.Queue.Enqueue(context.WithoutCancel(ctx), s.batch...)
	switch code := spanner.ErrCode(err); {
	case code == codes.DeadlineExceeded || code == codes.Unavailable:
		return unsureError{fmt.Errorf("lines %d to %d may or may not have been sent; all before them were, and none after: %w", s.sentLine+1, s.lastLine, err)}
	case err != nil:
		return fmt.Errorf("lines %d to %d: %w", s.sentLine+1, s.lastLine, err)
	}
	s.sentLine, s.batch, s.lineOf, s.bytes = s.lastLine, nil, nil, 0
	for _, r := range results {
		if !r.New && !r.Replaced {
			s.Skipped.Add(1)
		} else if s.Sent.Add(1); r.Replaced {
			s.Replaced.Add(1)
		}
		if s.Keys != nil && err == nil {
			err = json.NewEncoder(s.Keys).Encode(result(r))
		}
	}
	return err
}
