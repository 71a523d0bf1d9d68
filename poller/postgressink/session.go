package postgressink

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/copysink"
)

// Nothing here outlives a transaction: no prepared statement, setting or lock. So any
// connection will do for the next one, as a pooler in transaction mode requires.

const (
	readWrite = "BEGIN ISOLATION LEVEL READ COMMITTED"
	oneMoment = "BEGIN ISOLATION LEVEL REPEATABLE READ"

	// lookUpByKey keeps a statement from scanning a table for each of its rows, which the
	// planner would do whenever it takes the staging table for empty.
	lookUpByKey = "SET LOCAL enable_seqscan = off"
)

// The SQLSTATEs that get special treatment.
const (
	notNullViolation   = "23502"
	uniqueViolation    = "23505"
	exclusionViolation = "23P01"
	undefinedTable     = "42P01"
	lockNotAvailable   = "55P03"
)

// settings returns the statement with which every transaction begins. A replica that
// freezes in the middle of one is cut off, and so lets go of its locks. Only the caller limits a statement's time.
func (s *Sink) settings() string {
	sql := `SELECT set_config('lock_timeout', '2s', true), set_config('jit', 'off', true),
		set_config('statement_timeout', '0', true),
		set_config('idle_in_transaction_session_timeout', '10s', true),
		CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END`
	if s.searchPath != "" {
		sql += ", set_config('search_path', " + literal(s.searchPath) + ", true)"
	}
	return sql
}

// session is a transaction.
type session struct{ tx pgx.Tx }

// transact commits what do has done, unless it fails.
func (s *Sink) transact(ctx context.Context, begin string, do func(session) error) error {
	return pgx.BeginTxFunc(ctx, s.pool, pgx.TxOptions{BeginQuery: begin + "; " + s.settings()}, func(tx pgx.Tx) error {
		return do(session{tx})
	})
}

func unprepared(args []any) []any { return append([]any{pgx.QueryExecModeExec}, args...) }

func (s session) exec(ctx context.Context, sql string, args ...any) error {
	_, err := s.tx.Exec(ctx, sql, unprepared(args)...)
	return err
}

func (s session) execAll(ctx context.Context, statements []string) error {
	if len(statements) == 0 {
		return nil
	}
	return s.exec(ctx, strings.Join(statements, ";\n"))
}

func (s session) row(ctx context.Context, sql string, args ...any) pgx.Row {
	return s.tx.QueryRow(ctx, sql, unprepared(args)...)
}

// rows returns rows that report the query's error.
func (s session) rows(ctx context.Context, sql string, args ...any) pgx.Rows {
	rows, _ := s.tx.Query(ctx, sql, unprepared(args)...)
	return rows
}

// try undoes what do has done if it fails, and leaves the transaction usable.
func (s session) try(ctx context.Context, do func() error) error {
	if err := s.exec(ctx, "SAVEPOINT attempt"); err != nil {
		return err
	}
	failed := do()
	if failed == nil {
		return s.exec(ctx, "RELEASE attempt")
	}
	if err := s.exec(ctx, "ROLLBACK TO attempt; RELEASE attempt"); err != nil {
		return failure.Outage(fmt.Errorf("the connection to PostgreSQL is lost: %w", err))
	}
	return failed
}

// pipeline is a transaction that takes one round trip.
type pipeline struct {
	sink  *Sink
	batch pgconn.Batch
	count int
}

func (s *Sink) newPipeline() *pipeline {
	p := &pipeline{sink: s}
	p.queue(readWrite, nil)
	p.queue(s.settings(), nil)
	return p
}

// parameters returns a statement's parameters: some texts, and then some arrays of text in binary form.
func parameters(arrays [][]byte, texts ...string) (values [][]byte, oids []uint32, formats []int16) {
	for _, text := range texts {
		values, oids = append(values, []byte(text)), append(oids, pgtype.TextOID)
	}
	for _, array := range arrays {
		values, oids = append(values, array), append(oids, pgtype.TextArrayOID)
	}
	return values, oids, []int16{pgtype.BinaryFormatCode}
}

// queue adds a statement, and returns its place among the results.
func (p *pipeline) queue(sql string, arrays [][]byte, texts ...string) int {
	values, oids, formats := parameters(arrays, texts...)
	p.batch.ExecParams(sql, values, oids, formats, nil)
	p.count++
	return p.count - 1
}

func (p *pipeline) run(ctx context.Context) ([]*pgconn.Result, error) {
	p.queue("COMMIT", nil)
	conn, err := p.sink.pool.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	defer conn.Release()
	results, err := conn.Conn().PgConn().ExecBatch(ctx, &p.batch).ReadAll()
	if err != nil {
		_, _ = conn.Exec(ctx, "ROLLBACK") // if this fails too, the pool closes the connection
	}
	return results, err
}

// blamesRow reports whether an error says that PostgreSQL cannot store some row at all.
func blamesRow(e *pgconn.PgError) bool {
	return strings.HasPrefix(e.Code, "22") || e.Code == "54000" || e.Code == "54001"
}

// refusalReason words such an error. The server's own message is left out where it may quote the value.
func refusalReason(e *pgconn.PgError) string {
	const prefix = "PostgreSQL cannot store the row: "
	switch e.Code {
	case "54000":
		return prefix + e.Message
	case "54001":
		return prefix + "its JSON is nested too deeply for max_stack_depth"
	case "22P05":
		return prefix + "the database's encoding lacks one of its characters"
	}
	return prefix + "a value is refused with SQLSTATE " + e.Code
}

// explain tells an outage from a refusal.
func explain(err error) error {
	e, fromServer := errors.AsType[*pgconn.PgError](err)
	switch {
	case err == nil, failure.IsRefusal(err), errors.Is(err, copysink.ErrStale), errors.As(err, new(*copysink.Held)):
		return err
	case errors.As(err, new(*tls.CertificateVerificationError)):
		return failure.Refuse("%w", err)
	case !fromServer, e.Code == "25P03", slices.Contains([]string{"08", "40", "53", "55", "57", "58"}, e.Code[:2]):
		return failure.Outage(fmt.Errorf("PostgreSQL is away or busy: %w", err))
	case e.Code == "42501":
		return failure.Refuse("PostgreSQL refuses this user: let it own the tables of the copy, or create them: %w", err)
	case slices.Contains([]string{"0A", "2B"}, e.Code[:2]):
		return failure.Refuse("something of yours in PostgreSQL is in the way of a change to the copy: remove it: %w "+
			"(%s)", err, e.Detail)
	case slices.Contains([]string{"25", "28", "3D", "3F", "42"}, e.Code[:2]):
		return failure.Refuse("PostgreSQL refuses: check the sink's user, password and database, and the table: %w", err)
	}
	// A trigger's message may quote a row.
	return failure.Refuse("PostgreSQL refuses with SQLSTATE %s, and its log says why", e.Code)
}

func hasCode(err error, codes ...string) bool {
	e, ok := errors.AsType[*pgconn.PgError](err)
	return ok && slices.Contains(codes, e.Code)
}

func quote(name string) string { return pgx.Identifier{name}.Sanitize() }

var escapeLiteral = strings.NewReplacer(`\`, `\\`, `'`, `''`)

func literal(text string) string { return "E'" + escapeLiteral.Replace(text) + "'" }
