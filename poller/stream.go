package poller

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/catalog"
	"github.com/spez/spez/internal/dialect"
)

const (
	// heartbeat is the shortest interval that Spanner allows.
	heartbeat = time.Second
	// maxRetention is the longest that any stream keeps its records.
	maxRetention = 31 * day
	day          = 24 * time.Hour
	// retentionMargin keeps a feed that starts at the edge of retention from
	// falling over it before the partitions have been taken.
	retentionMargin = 10 * time.Minute
)

// streamQuery reads one partition from start to end, both inclusive. With no
// token it lists the partitions at start, and with no end it reads until the
// partition ends.
func (p *Poller) streamQuery(ctx context.Context, token string, start, end time.Time) (opener, error) {
	cat, err := p.catalog(ctx)
	if err != nil {
		return nil, err
	}
	if p.stream.Load() == nil {
		if _, err := p.describeStream(ctx, cat, latest); err != nil {
			return nil, err
		}
	}
	name := *p.stream.Load()
	sql := "SELECT ChangeRecord FROM " + cat.Dialect.Quote("READ_"+name) + "(@p1, @p2, @p3, @p4)"
	if cat.Dialect == dialect.PostgreSQL {
		sql = "SELECT * FROM " + cat.Dialect.Quote("spanner.read_json_"+name) + "(@p1, @p2, @p3, @p4, null)"
	}
	stmt := cat.Dialect.Statement(sql, start.Truncate(time.Microsecond), spanner.NullTime{Time: end, Valid: !end.IsZero()},
		spanner.NullString{StringVal: token, Valid: token != ""}, heartbeat.Milliseconds())
	return request{"spez-stream", p.cfg.Priority}.query(stmt), nil
}

// outOfRange reports whether a stream query was refused for its start time.
func outOfRange(err error) bool {
	code := status.Code(err)
	return code == codes.OutOfRange || code == codes.InvalidArgument && strings.Contains(err.Error(), "start_timestamp is too far in the past")
}

// retained reports whether the stream can still be read from a past time.
func (p *Poller) retained(ctx context.Context, at time.Time) (bool, error) {
	at = at.Truncate(time.Microsecond)
	open, err := p.streamQuery(ctx, "", at, at)
	if err == nil {
		err = readRows(ctx, p.cfg.Source.Single(), open, p.cfg.sendTimeout(), func(*spanner.Row) error { return nil })
	}
	if outOfRange(err) {
		return false, nil
	}
	return err == nil, err
}

// earliest returns the first time from which the stream can be read. No view
// says when a stream was created, so it searches by asking.
func (p *Poller) earliest(ctx context.Context) (time.Time, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*p.cfg.sendTimeout())
	defer cancel()
	good, err := p.now(ctx)
	if err != nil {
		return good, err
	}
	now := good
	for bad := good.Add(-maxRetention); good.Sub(bad) > time.Microsecond; {
		mid := bad.Add(good.Sub(bad) / 2).Truncate(time.Microsecond)
		if ok, err := p.retained(ctx, mid); err != nil {
			return good, err
		} else if ok {
			good = mid
		} else {
			bad = mid
		}
	}
	cat, err := p.catalog(ctx)
	if err != nil {
		return good, err
	}
	s, err := p.describeStream(ctx, cat, latest)
	if err == nil && atEdge(now.Sub(good), s.Options["retention_period"]) {
		good = good.Add(retentionMargin)
	}
	return good, err
}

// atEdge reports whether a stream's oldest record is about to expire. The default
// retention is one day or seven, depending on when the stream was made.
func atEdge(age time.Duration, retention string) bool {
	periods := []time.Duration{day, 7 * day}
	if days, ok := strings.CutSuffix(retention, "d"); ok {
		hours, _ := time.ParseDuration(days + "h")
		periods = []time.Duration{24 * hours}
	} else if period, err := time.ParseDuration(retention); err == nil {
		periods = []time.Duration{period}
	}
	return slices.ContainsFunc(periods, func(p time.Duration) bool { return (age - p).Abs() < retentionMargin })
}

// checkRetained returns a fatal problem if the feed reads a stream that no
// longer has, or never had, the changes just after a position.
func (p *Poller) checkRetained(ctx context.Context, position time.Time) error {
	if !p.streaming() {
		return nil
	}
	if ok, err := p.retained(ctx, later(position, time.Unix(0, 0))); ok || err != nil {
		return err
	}
	first, err := p.earliest(ctx)
	if err != nil {
		return err
	}
	return fatalf("to send the tables' present rows instead, set snapshot=true and run `spez rewind --to now`; "+
		"to accept the gap, run `spez rewind --to` with its end or a later time",
		"change stream %s has no records from %s to %s, because they expired or it was created later",
		p.cfg.ChangeStream, position.Format(time.RFC3339Nano), first.Format(time.RFC3339Nano))
}

// checkStream returns a fatal problem unless the stream, as it was at a time,
// gave whole rows of the planned tables.
func (p *Poller) checkStream(ctx context.Context, cat catalog.Catalog, at time.Time, plans ...*plan) error {
	s, err := p.describeStream(ctx, cat, at)
	if err != nil {
		return err
	}
	return errors.Join(streamProblems(cat.Dialect, s, plans)...)
}

func (p *Poller) describeStream(ctx context.Context, cat catalog.Catalog, at time.Time) (*catalog.Stream, error) {
	ctx, cancel := context.WithTimeout(ctx, p.cfg.sendTimeout())
	defer cancel()
	s, err := cat.Stream(ctx, at, p.cfg.ChangeStream)
	if err != nil {
		return nil, err
	}
	if s == nil {
		return nil, fatalf("run `spez setup`, correct changeStream, or grant the database role SELECT on the stream", "change stream %s does not exist in %s", p.cfg.ChangeStream, cat.Client.DatabaseName())
	}
	p.stream.Store(&s.Name)
	return s, nil
}

func streamProblems(d dialect.Dialect, s *catalog.Stream, plans []*plan) []error {
	var problems []error
	if strings.EqualFold(s.Options["partition_mode"], "MUTABLE_KEY_RANGE") {
		problems = append(problems, fatalf("name another changeStream and let `spez setup` create it",
			"change stream %s has partition mode MUTABLE_KEY_RANGE, which Spez cannot read", s.Name))
	}
	if !wholeRows(s.Options["value_capture_type"]) {
		problems = append(problems, fatalf(captureDDL(d, s.Name),
			"change stream %s records only the columns that a write changed, so the others would look NULL", s.Name))
	}
	mended, lacking := slices.Clone(s.Tables), []string{}
	for _, pl := range plans {
		w, watched := s.Watches(pl.info.Name)
		if watched && (w.AllColumns || !slices.ContainsFunc(pl.columns, func(c string) bool { return !pl.info.IsKey(c) && !containsFold(w.Columns, c) })) {
			continue
		}
		lacking = append(lacking, pl.table.Name)
		mended = slices.DeleteFunc(mended, func(w catalog.Watched) bool { return w.Table == pl.info.Name })
		mended = append(mended, catalog.Watched{Table: pl.info.Name, AllColumns: true})
	}
	if len(lacking) > 0 {
		problems = append(problems, fatalf(fmt.Sprintf("ALTER CHANGE STREAM %s SET FOR %s", d.Quote(s.Name), watchList(d, mended)),
			"change stream %s does not watch every column that is sent of %s", s.Name, strings.Join(lacking, ", ")))
	}
	return problems
}

func wholeRows(captureType string) bool {
	return strings.HasPrefix(strings.ToUpper(captureType), "NEW_ROW")
}

func captureDDL(d dialect.Dialect, stream string) string {
	return fmt.Sprintf("ALTER CHANGE STREAM %s SET %s(value_capture_type = 'NEW_ROW')", d.Quote(stream), d.Pick("OPTIONS ", ""))
}

func createStreamDDL(d dialect.Dialect, stream string, tables []catalog.Watched) string {
	return fmt.Sprintf("CREATE CHANGE STREAM %s FOR %s %s (value_capture_type = 'NEW_ROW')", d.Quote(stream), watchList(d, tables), d.Pick("OPTIONS", "WITH"))
}

func watchList(d dialect.Dialect, tables []catalog.Watched) string {
	list := make([]string, len(tables))
	for i, w := range tables {
		if list[i] = d.Quote(w.Table); !w.AllColumns {
			columns := make([]string, len(w.Columns))
			for j, c := range w.Columns {
				columns[j] = d.Quote(c)
			}
			list[i] += "(" + strings.Join(columns, ", ") + ")"
		}
	}
	return strings.Join(list, ", ")
}
