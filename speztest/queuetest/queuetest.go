// Package queuetest helps to test code that sends or handles jobs, on the real queue in a [speztest.Env].
package queuetest

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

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
	for opts := (queue.ListOptions{Kind: kind.Name}); ; {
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

// Attempt says which attempt at which job a handler is to see. Zero means a random key, and the first of many.
type Attempt struct {
	Key    string
	Number int
	Last   bool
}

// Work calls a handler once with a value, and returns its error, of which [queue.IsPermanent] tells more. The
// delivery is a real one, from a queue of its own in env's database, so the handler can call AckTx.
func Work[T any](
	t testing.TB, env *speztest.Env, kind queue.Kind[T], value T,
	handler func(context.Context, *queue.Delivery, T) error, as ...Attempt,
) error {
	t.Helper()
	q, a := New(t, env, "queuetest_"+strings.ToLower(rand.Text())), cmp.Or(as...)
	a.Key = cmp.Or(a.Key, strings.ToLower(rand.Text()))
	must(t, kind.Send(t.Context(), q, value, queue.Message{Key: a.Key}))
	_, err := Run(t, q, a.Key, kind, func(ctx context.Context, d *queue.Delivery, value T) error {
		d.Attempt, d.LastAttempt = max(a.Number, 1), a.Last
		return handler(ctx, d, value)
	})
	return err
}

// Run calls a handler once with the job that has a key, even if it is not due until tomorrow, and settles it as a
// worker would. It returns the job as it then stands, if it is still there or kept, and the handler's error.
func Run[T any](
	t testing.TB, q *queue.Queue, key string, kind queue.Kind[T], handler func(context.Context, *queue.Delivery, T) error,
) (queue.Job, error) {
	t.Helper()
	ctx := t.Context()
	_, err := q.Retry(ctx, key)
	must(t, err)
	r, err := q.NewReceiver(queue.ReceiverConfig{LeaseDuration: time.Hour})
	must(t, err)
	ds, err := r.Claim(ctx, math.MaxInt32)
	must(t, err)
	i := slices.IndexFunc(ds, func(d *queue.Delivery) bool { return d.Key == key && d.Kind == kind.Name })
	if i < 0 {
		t.Fatalf("queue %s has no job %q of kind %q that can be claimed", q.Name(), key, kind.Name)
	}
	d := ds[i]
	must(t, r.Release(ctx, slices.Delete(ds, i, i+1)...))
	value, result := kind.Decode(d.Payload)
	if result == nil {
		result = handler(ctx, d, value)
	}
	if result == nil {
		err = r.Ack(ctx, d)
	} else {
		err = r.Nack(ctx, result, d)
	}
	if !errors.Is(err, queue.ErrClaimLost) { // the handler may have settled it
		must(t, err)
	}
	job, err := q.Get(ctx, key)
	if !errors.Is(err, queue.ErrNoJob) {
		must(t, err)
	}
	return job, result
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
