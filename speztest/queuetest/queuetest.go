// Package queuetest helps to test code that sends or handles jobs, on the real queue in a [speztest.Env].
package queuetest

import (
	"context"
	"crypto/rand"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
)

// New creates a queue in env's database.
func New(t testing.TB, env *speztest.Env, name string) *queue.Queue {
	t.Helper()
	must(t, queue.Create(t.Context(), env.Admin, env.Spanner, name))
	q, err := queue.New(queue.Config{Client: env.Spanner, Name: name})
	must(t, err)
	return q
}

// Job is a job with its payload decoded.
type Job[T any] struct {
	queue.Job
	Value T
}

// Sent returns the jobs of a kind that are in a queue, oldest commit first. It takes none.
func Sent[T any](t testing.TB, q *queue.Queue, kind queue.Kind[T]) (sent []Job[T]) {
	t.Helper()
	for opts := (queue.ListOptions{}); ; {
		page, next, err := q.List(t.Context(), opts)
		must(t, err)
		for _, j := range page {
			if j.Kind == kind.Name {
				value, err := kind.Decode(j.Payload)
				must(t, err)
				sent = append(sent, Job[T]{j, value})
			}
		}
		if opts.After = next; next == "" {
			slices.SortStableFunc(sent, func(a, b Job[T]) int { return a.SentAt.Compare(b.SentAt) })
			return sent
		}
	}
}

// RequireSent ends the test unless exactly one job of a kind in the queue has this value, and returns that job.
func RequireSent[T any](t testing.TB, q *queue.Queue, kind queue.Kind[T], want T) queue.Job {
	t.Helper()
	// A codec may drop what is in no payload, such as a time's monotonic reading.
	m, err := kind.Message(want)
	must(t, err)
	want, err = kind.Decode(m.Payload)
	must(t, err)
	var found []queue.Job
	var values []T
	for _, j := range Sent(t, q, kind) {
		if values = append(values, j.Value); string(j.Payload) == string(m.Payload) || reflect.DeepEqual(j.Value, want) {
			found = append(found, j.Job)
		}
	}
	if len(found) != 1 {
		t.Fatalf("queue %s should have one job of kind %q with %+v, and has %d among %+v", q.Name(), kind.Name, want, len(found), values)
	}
	return found[0]
}

// Work calls a handler once with a value, and returns its error. The delivery is a real
// one, from a queue of its own in env's database, so the handler can call AckTx.
func Work[T any](t testing.TB, env *speztest.Env, kind queue.Kind[T], value T, handler func(context.Context, *queue.Delivery, T) error) error {
	t.Helper()
	q := New(t, env, "queuetest_"+strings.ToLower(rand.Text()))
	m, err := kind.Message(value)
	must(t, err)
	must(t, q.Send(t.Context(), m))
	r, err := q.NewReceiver(queue.ReceiverConfig{})
	must(t, err)
	ds, err := r.Claim(t.Context(), 1)
	must(t, err)
	value, err = kind.Decode(ds[0].Payload)
	must(t, err)
	return handler(t.Context(), ds[0], value)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
