package store

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
)

const (
	// HeartbeatPeriod is how often a running receiver says that it is alive.
	HeartbeatPeriod = 15 * time.Second
	// workerLifetime is how long it counts as alive after that.
	workerLifetime = 3 * HeartbeatPeriod
)

// Worker is a running receiver.
type Worker struct {
	ID   int64
	Name string
	// Kinds is nil if it takes any.
	Kinds []string
	// Shares says that it takes turns at looking, which one with a poll interval of its own does not.
	Idle, Shares      bool
	StartedAt, SeenAt time.Time
}

// Heartbeat stores that a receiver is alive, in a single call.
func (s *Store) Heartbeat(ctx context.Context, w Worker) error {
	kinds, _ := json.Marshal(w.Kinds) // strings
	expiresAt := time.Now().Add(time.Hour)
	values := []any{w.ID, w.Name, string(kinds), w.Idle, w.Shares, w.StartedAt, spanner.CommitTimestamp, expiresAt}
	return s.apply(ctx, spanner.InsertOrUpdate(s.workers, namesOf(workerColumns), values))
}

// Retire stores that a receiver has stopped.
func (s *Store) Retire(ctx context.Context, id int64) error {
	return s.apply(ctx, spanner.Delete(s.workers, spanner.Key{id}))
}

func (s *Store) apply(ctx context.Context, m *spanner.Mutation) error {
	ctx, cancel := context.WithTimeout(ctx, HeartbeatPeriod)
	defer cancel()
	_, err := s.Client.Apply(ctx, []*spanner.Mutation{m},
		spanner.ApplyAtLeastOnce(), spanner.ExcludeTxnFromChangeStreams(),
		spanner.TransactionTag("spez-queue-heartbeat"))
	return err
}

// Workers returns the receivers that are alive, by ID.
func (r Reader) Workers(ctx context.Context) (all []Worker, err error) {
	q := query{table: r.workers, keys: spanner.AllKeys(), columns: namesOf(workerColumns[:7]), tag: "workers"}
	clock, err := r.each(ctx, q, func(src *spanner.Row) error {
		var w Worker
		var kinds string
		err := src.Columns(&w.ID, &w.Name, &kinds, &w.Idle, &w.Shares, &w.StartedAt, &w.SeenAt)
		err = cmp.Or(err, json.Unmarshal([]byte(kinds), &w.Kinds))
		all = append(all, w)
		return err
	})
	return slices.DeleteFunc(all, func(w Worker) bool { return clock.Read.Sub(w.SeenAt) > workerLifetime }), err
}
