// Package queuesql sends and acknowledges jobs in a transaction of [database/sql], and so of GORM or sqlc.
//
// The transaction must be on the queue's database, through a driver for Spanner such as go-sql-spanner. The
// [queue.Queue] still needs its own client, for the reads that take no locks. Unlike the native forms, these run
// statements at once: so roll the transaction back if one fails, and keep a payload under 7 MiB. Once a statement has
// written a commit timestamp to a table, Spanner allows only inserts there: so call AckTx before SendTx to its queue.
package queuesql

import (
	"context"
	"database/sql"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/internal/store"
)

// SendTx is [queue.Queue.SendTx] for a *sql.Tx. A key that is taken gives [queue.ErrDuplicate] at once.
func SendTx(ctx context.Context, tx *sql.Tx, q *queue.Queue, msgs ...queue.Message) error {
	return q.SendTx(store.WithSQL(ctx, tx), nil, msgs...)
}

// AckTx is [queue.Delivery.AckTx] for a *sql.Tx. If it returns [queue.ErrClaimLost], roll back:
// then the transaction's writes happen exactly once, however often the message is delivered.
func AckTx(ctx context.Context, tx *sql.Tx, d *queue.Delivery) error {
	return d.AckTx(store.WithSQL(ctx, tx), nil)
}
