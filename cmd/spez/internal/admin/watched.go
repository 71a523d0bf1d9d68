package admin

import (
	"context"
	"sync"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/spez/spez/internal/cond"
)

const (
	readEvery   = 2 * time.Second
	readTimeout = 30 * time.Second
	// chartEvery is how often the feeds are read while nobody looks, so that a page just opened has charts.
	chartEvery = 20 * time.Second
	// staleAfter is the age from which stored state is no longer shown as the present.
	staleAfter = 10 * time.Second
	// countsStaleAfter is the same for queues, which may be many and slow to count.
	countsStaleAfter = time.Minute
	// readWait is how long the first request after a quiet time waits for a fresh read.
	readWait = 1500 * time.Millisecond
)

// reading is the last value that could be read, and the error of any later attempt.
type reading[T any] struct {
	value T
	time  time.Time
	err   error
}

// watched reads something apart from the requests, so that the page answers during an
// outage, and any number of open pages cost one read every few seconds.
type watched[T any] struct {
	wanted chan struct{}
	// rests is set if a slow read is to be followed by as long a pause.
	rests bool

	mu           sync.Mutex
	last         reading[T]
	began, ended time.Time // of the last attempt
	endedFrom    time.Time // when the last attempt that has ended began
	resting      bool
	hurry        context.CancelFunc
	changed      cond.Signal
}

func newWatched[T any](rests bool) *watched[T] {
	return &watched[T]{wanted: make(chan struct{}, 1), rests: rests, hurry: func() {}}
}

// run reads whenever that is wanted or idle ticks, and then calls done.
func (w *watched[T]) run(ctx context.Context, read func(context.Context) (T, error), idle <-chan time.Time, done func()) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-w.wanted:
		case <-idle:
		}
		pause, hurry := context.WithCancel(ctx)
		began := time.Now()
		w.update(func() { w.began, w.hurry = began, hurry })
		readCtx, cancel := context.WithTimeout(ctx, readTimeout)
		value, err := read(readCtx)
		cancel()
		w.update(func() {
			if w.last.err = err; err == nil {
				w.last.value, w.last.time = value, time.Now()
			}
		})
		done()
		w.update(func() {
			w.ended, w.endedFrom, w.resting = time.Now(), began, true
			w.changed.Raise()
		})
		// Reads keep to the clock, so how often pages ask changes nothing. Only an action cuts the pause short.
		next := time.Now().Add(readEvery * 3 / 2)
		if took := time.Since(began); w.rests && took > readEvery {
			next = next.Add(took)
		}
		_ = gax.Sleep(pause, time.Until(next.Truncate(readEvery)))
		w.update(func() { w.resting = false })
		hurry()
	}
}

func (w *watched[T]) update(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
}

func (w *watched[T]) get() (r reading[T]) {
	w.update(func() { r = w.last })
	return r
}

// want asks for a read. If the last is from before a quiet time, it returns what to wait for.
func (w *watched[T]) want() (fresh <-chan struct{}) {
	w.update(func() {
		if hangs := w.began.After(w.ended) && time.Since(w.began) > readWait; !hangs && !w.resting && time.Since(w.ended) > 2*readEvery {
			fresh = w.changed.Next()
		}
	})
	select {
	case w.wanted <- struct{}{}:
	default:
	}
	return fresh
}

// refresh asks for a read with no pause before it, and waits until that or ctx has ended.
func (w *watched[T]) refresh(ctx context.Context) {
	for asked := time.Now(); ctx.Err() == nil; {
		var changed <-chan struct{}
		w.update(func() {
			if w.endedFrom.Before(asked) {
				changed = w.changed.Next()
				w.hurry()
			}
		})
		if changed == nil {
			return
		}
		w.want()
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// look returns the picture for a request.
func (s *Server) look(ctx context.Context) *picture {
	if s.cfg.Store != nil {
		ctx, cancel := context.WithTimeout(ctx, readWait)
		defer cancel()
		for _, fresh := range []<-chan struct{}{s.feeds.want(), s.queues.want()} {
			if fresh != nil {
				select {
				case <-fresh:
				case <-ctx.Done():
				}
			}
		}
	}
	return s.picture.Load()
}
