package consumer

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"

	"github.com/spez/spez/internal/ddl"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/queue"
)

// The version of the table's layout is in its name: a later layout is another
// table, so no release can misread one. An ID starts with a hash, which spreads
// the writes. Rows outlast Pub/Sub's longest retention, 31 days.
const (
	handledTable = "spez_handled_v1"
	onceTag      = "spez-once"
)

// DDL returns the statements that create the table in which [ExactlyOnce] records
// events. They are safe to repeat.
func DDL(d databasepb.DatabaseDialect) []string {
	return []string{dialect.Dialect(d).Pick(`CREATE TABLE IF NOT EXISTS `+handledTable+` (
  event_id STRING(MAX) NOT NULL,
  source STRING(MAX) NOT NULL,
  handled_at TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)
) PRIMARY KEY (event_id, source), ROW DELETION POLICY (OLDER_THAN(handled_at, INTERVAL 35 DAY))`,
		`CREATE TABLE IF NOT EXISTS `+handledTable+` (
  event_id text NOT NULL,
  source text NOT NULL,
  handled_at spanner.commit_timestamp NOT NULL,
  PRIMARY KEY (event_id, source)
) TTL INTERVAL '35 days' ON handled_at`)}
}

// Create applies [DDL] to the client's database.
func Create(ctx context.Context, admin *database.DatabaseAdminClient, client *spanner.Client) error {
	d, err := dialect.Of(ctx, client)
	if err != nil {
		return err
	}
	return ddl.Apply(ctx, admin, client.DatabaseName(), DDL(databasepb.DatabaseDialect(d)))
}

// ExactlyOnce runs f in a transaction whose writes happen exactly once for e, however
// often e is delivered. As in any Spanner transaction, f itself may run again.
// A handler may call ExactlyOnce only one time for an event, and should return its error.
//
// An event from a queue in the client's database is acknowledged in the
// transaction. Any other has its ID recorded there for 35 days, in the table that
// [Create] makes, and a repeat returns nil without calling f.
func ExactlyOnce(ctx context.Context, client *spanner.Client, e *Event, f func(context.Context, *spanner.ReadWriteTransaction) error) error {
	return ExactlyOnceBatch(ctx, client, []*Event{e}, func(ctx context.Context, tx *spanner.ReadWriteTransaction, _ []*Event) error {
		return f(ctx, tx)
	})
}

// ExactlyOnceBatch is [ExactlyOnce] for events of one batch, in one transaction. It gives f
// those that are not repeats, in order. Each takes some of the commit's mutations:
// three in the table of IDs, and about as many in a queue.
func ExactlyOnceBatch(ctx context.Context, client *spanner.Client, events []*Event, f func(context.Context, *spanner.ReadWriteTransaction, []*Event) error) error {
	pending, err := enterOnce(events)
	if err != nil || len(pending) == 0 {
		return err
	}
	admit, r := recordIDs, pending[0].from.run
	if r.queue != nil && r.cfg.Source.spanner.DatabaseName() == client.DatabaseName() {
		admit = ackClaims
	}
	var fresh []*Event
	_, err = client.ReadWriteTransactionWithOptions(ctx, func(ctx context.Context, tx *spanner.ReadWriteTransaction) (err error) {
		if fresh, err = admit(ctx, tx, pending); err != nil || len(fresh) == 0 {
			return err
		}
		return f(ctx, tx, slices.Clone(fresh))
	}, spanner.TransactionOptions{TransactionTag: onceTag, IsolationLevel: sppb.TransactionOptions_SERIALIZABLE})
	for _, e := range pending {
		e.from.applied, e.from.inOnce = err == nil, err == nil
	}
	if err == nil {
		r.tel.repeats.Add(ctx, int64(len(pending)-len(fresh)), r.tel.labels)
	}
	return err
}

// enterOnce returns the events whose transaction is not known to have committed.
func enterOnce(events []*Event) (pending []*Event, err error) {
	for _, e := range events {
		switch d := e.from; {
		case d == nil || d.run != events[0].from.run:
			return nil, Permanent(errors.New("consumer: ExactlyOnce needs events that one Consumer gave to its handler"))
		case d.inOnce:
			// Skipping it as a repeat would lose the second transaction's writes.
			return nil, Permanent(errors.New("consumer: ExactlyOnce was called twice for one event: make all its writes in one transaction"))
		case d.applied:
			d.inOnce = true
		default:
			pending = append(pending, e)
		}
	}
	return pending, nil
}

// ackClaims fails the transaction if any claim was lost.
func ackClaims(ctx context.Context, tx *spanner.ReadWriteTransaction, events []*Event) ([]*Event, error) {
	claims := make([]*queue.Delivery, len(events))
	for i, e := range events {
		claims[i] = e.from.claim
	}
	return events, events[0].from.run.receiver.AckTx(ctx, tx, claims...)
}

// recordIDs returns the events that the table did not have. Reading locks the
// absent keys, so of two transactions for one event only one commits.
func recordIDs(ctx context.Context, tx *spanner.ReadWriteTransaction, events []*Event) (fresh []*Event, err error) {
	source := events[0].from.run.cfg.Source.String()
	keys := make([]spanner.Key, len(events))
	for i, e := range events {
		keys[i] = spanner.Key{e.from.event.ID, source}
	}
	seen := make(map[string]bool)
	rows := tx.ReadWithOptions(ctx, handledTable, spanner.KeySetFromKeys(keys...), []string{"event_id"}, &spanner.ReadOptions{RequestTag: onceTag})
	err = rows.Do(func(r *spanner.Row) error {
		seen[r.ColumnValue(0).GetStringValue()] = true
		return nil
	})
	if spanner.ErrCode(err) == codes.NotFound {
		// No event is to blame, and retries would end by making dead letters of them all.
		err = fmt.Errorf("consumer: ExactlyOnce needs the table %s, which consumer.Create makes: %w", handledTable, err)
		events[0].from.run.fail(err)
	}
	if err != nil {
		return nil, err
	}
	var records []*spanner.Mutation
	for _, e := range events {
		if id := e.from.event.ID; !seen[id] {
			seen[id], fresh = true, append(fresh, e)
			records = append(records, spanner.Insert(handledTable, []string{"event_id", "source", "handled_at"}, []any{id, source, spanner.CommitTimestamp}))
		}
	}
	return fresh, tx.BufferWrite(records)
}
