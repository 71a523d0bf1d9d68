package store

import (
	"context"
	"database/sql"
	"errors"
	"maps"
	"runtime"
	"slices"
	"sync"
	"time"
	"weak"

	"cloud.google.com/go/spanner"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/queue/internal/claim"
)

// CommitBytes bounds the messages that a receiver's transaction touches. A commit holds 100 MiB, and that
// counts the copy of a finished job and what a change stream records of each row, in base64.
const CommitBytes = 24 << 20

// Tx is one call's part in a read-write transaction. Its writes are added to the transaction if the call succeeds.
type Tx struct {
	Reader
	journal
	earlier *journal // of the calls before this one

	writes    []write
	leaving   []*claim.Entry // from their groups
	notify    bool
	endedRuns []*runEnd
	// revivedRuns were dead. cancelsChildren is set once this call has no room for another run's.
	revivedRuns     []string
	cancelsChildren bool
	// Woke says that a message has become due.
	Woke bool
}

// journal is what calls have done to a queue. Spanner shows a transaction none of its own mutations,
// so without it an acknowledgement would delete the message that has just replaced its own.
type journal struct {
	// changed has what is now under each key that was written, which is nil after a removal.
	changed      map[string]*Row
	newSchedules map[string]*Row
	newControls  map[string]Controls
	newRuns      map[string]*runRow
	newSteps     map[runStep]Step
	rungLanes    map[claim.LaneName]bool
	// left counts the stored messages that have left each group.
	left map[string]int
}

func newJournal() journal {
	return journal{
		changed: map[string]*Row{}, newSchedules: map[string]*Row{}, newControls: map[string]Controls{},
		newRuns: map[string]*runRow{}, newSteps: map[runStep]Step{}, left: map[string]int{},
		rungLanes: map[claim.LaneName]bool{},
	}
}

// Func is a call's part in a transaction.
type Func func(context.Context, *Tx) error

// Transact runs f in a transaction of the queue's own.
func (s *Store) Transact(ctx context.Context, what string, f Func) error {
	ctx, cancel := context.WithTimeout(ctx, CallTimeout)
	defer cancel()
	began := time.Now()
	try := func(ctx context.Context, rw *spanner.ReadWriteTransaction) error {
		_, err := Reader{Store: s, rw: rw}.call(ctx, new(journal), f)
		return err
	}
	_, err := s.Client.ReadWriteTransactionWithOptions(ctx, try, spanner.TransactionOptions{
		TransactionTag:              "spez-queue-" + what,
		IsolationLevel:              sppb.TransactionOptions_SERIALIZABLE, // whatever the client's default
		ExcludeTxnFromChangeStreams: true,
	})
	s.Committed(ctx, what, began, err)
	return err
}

// journals has a *sharedJournal for each queue in each of the callers' transactions, until that is collected. It is
// global since Spanner's transaction has no place for it, and the calls need share neither a context nor a Store.
var journals sync.Map

type journalKey struct {
	tx      weak.Pointer[spanner.ReadWriteTransaction]
	sqlTx   weak.Pointer[sql.Tx]
	address string
}

type sharedJournal struct {
	sync.Mutex
	journal
}

// Within runs f in a caller's transaction, in sight of all earlier calls in it. If rw is nil,
// the transaction is the one that [WithSQL] has put into ctx.
func (s *Store) Within(ctx context.Context, rw *spanner.ReadWriteTransaction, f Func) error {
	r := Reader{Store: s, rw: rw}
	if rw == nil {
		r.sqlTx, _ = ctx.Value(sqlTxKey{}).(*sql.Tx)
	}
	if rw == nil && r.sqlTx == nil {
		return errors.New("the transaction is nil")
	}
	key := journalKey{weak.Make(rw), weak.Make(r.sqlTx), s.Address()}
	entry, found := journals.LoadOrStore(key, &sharedJournal{journal: newJournal()})
	if forget := func(key journalKey) { journals.Delete(key) }; !found && rw != nil {
		runtime.AddCleanup(rw, forget, key)
	} else if !found {
		runtime.AddCleanup(r.sqlTx, forget, key)
	}
	shared := entry.(*sharedJournal)
	shared.Lock()
	defer shared.Unlock()
	done, err := r.call(ctx, &shared.journal, f)
	if err == nil {
		shared.add(done)
	}
	return err
}

// call runs f, adds its writes to the transaction, and returns what it has done.
func (r Reader) call(ctx context.Context, earlier *journal, f Func) (*journal, error) {
	tx := &Tx{Reader: r, journal: newJournal(), earlier: earlier}
	if err := f(ctx, tx); err != nil {
		return nil, err
	}
	if err := tx.endRuns(ctx); err != nil {
		return nil, err
	}
	if err := tx.wakeGroups(ctx); err != nil {
		return nil, err
	}
	if tx.notify {
		tx.put(noticeKey, claim.Notice, claim.Untimed, cells{})
	}
	return &tx.journal, tx.flush(ctx)
}

func (j *journal) add(later *journal) {
	maps.Copy(j.changed, later.changed)
	maps.Copy(j.newSchedules, later.newSchedules)
	maps.Copy(j.newControls, later.newControls)
	maps.Copy(j.newRuns, later.newRuns)
	maps.Copy(j.newSteps, later.newSteps)
	maps.Copy(j.rungLanes, later.rungLanes)
	maps.Copy(j.left, later.left)
}

// written returns what the transaction has put under a key, if it has.
func (tx *Tx) written(key string) (*Row, bool) {
	r, ok := tx.changed[key]
	if !ok {
		r, ok = tx.earlier.changed[key]
	}
	return r, ok
}

// gone reports whether the transaction has taken a message out of the queue or its group.
func (tx *Tx) gone(e *claim.Entry) bool {
	r, written := tx.written(e.Key)
	return written && !r.Is(e)
}

// status returns where the wanted messages stand after the transaction's own changes.
func (tx *Tx) status(ctx context.Context, wanted []*claim.Entry) (map[string]*Row, error) {
	unwritten := slices.DeleteFunc(slices.Clone(wanted), func(e *claim.Entry) bool {
		_, written := tx.written(e.Key)
		return written
	})
	rows, err := tx.get(ctx, unwritten, query{columns: endColumns})
	if err != nil {
		return nil, err
	}
	for _, e := range wanted {
		if r, _ := tx.written(e.Key); r != nil {
			rows[e.Key] = r
		}
	}
	return rows, err
}

func (tx *Tx) update(key string, c cells) {
	c["key_hash"], c["message_key"] = keyHash(key), key
	tx.writeRow(update, tx.messages, c)
}

// move puts a message into a state, and voids any claim that c does not set.
func (tx *Tx) move(key string, state claim.State, dueAt time.Time, c cells) {
	c["state"], c["due_at"], c["changed_at"] = string(state), dueAt, spanner.CommitTimestamp
	if state != claim.Claimed {
		c["claim"] = nil
	}
	tx.Woke = tx.Woke || state == claim.Ready
	tx.update(key, c)
}

// put writes a row that is no message, in place of any with its primary key.
func (tx *Tx) put(key spanner.Key, state claim.State, dueAt time.Time, c cells) {
	tx.writes = append(tx.writes, tx.otherRow(key, state, dueAt, c))
}

func (t Tables) otherRow(key spanner.Key, state claim.State, dueAt time.Time, more cells) write {
	c := cells{
		"key_hash": key[0], "message_key": key[1], "state": string(state), "shard": int64(0), "seq": nextSeq(),
		"due_at": dueAt, "changed_at": spanner.CommitTimestamp, senderColumn: true,
	}
	maps.Copy(c, more)
	return rowWrite(replace, t.messages, c)
}

// leave notes that a message has ended, and that now is under its key. Every end passes through here: an
// acknowledgement, a death, a cancellation, a replacement and a purge.
func (tx *Tx) leave(r, now *Row) {
	tx.changed[r.Key] = now
	if r.IsRun {
		tx.endedRuns = append(tx.endedRuns, &runEnd{key: r.Key, failure: "it was cancelled"})
	}
	if r.GroupID != "" {
		tx.leaving = append(tx.leaving, &r.Entry)
	}
}

// remove deletes a row. If a receiver holds it, that one soon learns of it.
func (tx *Tx) remove(r *Row) {
	tx.deleteMessage(r.Key)
	tx.leave(r, nil)
	tx.notify = tx.notify || r.State == claim.Claimed
}
