package tableplan

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
)

// Plan says how to read a table in the shape that it had at one time. It never
// changes: a new shape gets a new plan.
type Plan struct {
	Layout
	Dialect dialect.Dialect
	Info    *catalog.Table
	// Columns are those to read: [Layout.Read], then the timestamp if it is not among them.
	Columns []string
	// Timestamp is the place of a scan's timestamp column, or -1.
	Timestamp int
	// Virtual is set if a column is computed by queries, and so needs SQL.
	Virtual bool
	// Shards is the index to scan by, if any.
	Shards *catalog.Index
	// Unrecorded are the columns that are left out because a stream lacks them. Extra are
	// those that it lacks and the settings name, which are read from the table.
	Unrecorded, Extra []string
	// Unsent are the columns that are read only for shaping.
	Unsent []string

	// Embeds join the tables whose rows go into this one's. Join is set if this is such a table.
	Embeds []*Join
	Join   *Join
	// Document is set for the root of a document. It is equal among plans that make the same of the same rows.
	Document string

	// at is the time of the catalog entry that it was made from.
	at time.Time
	// types has the key, the columns that may be sent, and those that only join.
	types   map[string]*spannerpb.Type
	sources documentSchema
}

// chooseColumns decides which columns are read, and which of those are sent.
func (p *Plan) chooseColumns(t *Table, at time.Time) (read []avro.Column, err error) {
	needed, err := t.needs(p.Info)
	if err != nil {
		return nil, err
	}
	needed = append(needed, p.joinColumns()...)
	for _, c := range p.Info.Columns {
		key, recorded := p.Info.IsKey(c.Name), !t.Streaming || p.Info.Recorded(c)
		sent := key || p.types[c.Name] != nil && !isTokenList(c) && t.Wants(c.Name, at) && t.Payload == ""
		if p.inDocument() {
			recorded = key || p.follows(c)
		}
		if p.Join != nil && ContainsFold(t.Exclude, c.Name) { // nobody needs an embedded row's key
			sent = false
		}
		if sent && !recorded && len(t.Include) == 0 {
			p.Unrecorded, sent = append(p.Unrecorded, c.Name), false
		}
		switch {
		case sent:
			if err := t.checkSent(p.Info, c); err != nil {
				return nil, err
			}
		case key || ContainsFold(needed, c.Name):
			p.Unsent = append(p.Unsent, c.Name)
		default:
			continue
		}
		if !recorded && p.inDocument() {
			return nil, t.misfit("embed", "a document cannot keep up with column %s: have the change stream watch it, "+
				"or if it is generated, make it STORED and have the stream watch what it is computed from", c.Name)
		} else if !recorded {
			p.Extra = append(p.Extra, c.Name)
		}
		nullable := c.Nullable || t.Streaming && !key && p.Join == nil // a delete from a stream carries only its key
		read = append(read, avro.Column{Name: c.Name, Type: sqlType(c.Type, p.types[c.Name]), Nullable: nullable, Key: key})
		p.Columns = append(p.Columns, c.Name)
		p.Virtual = p.Virtual || c.Virtual
	}
	return read, nil
}

// planScan finds the timestamp column and the shard index.
func (p *Plan) planScan() error {
	ts, err := timestampColumn(p.Table, p.Dialect, p.Info)
	if err != nil {
		return err
	}
	if p.Timestamp = slices.Index(p.Columns, ts); p.Timestamp < 0 {
		p.Timestamp, p.Columns = len(p.Columns), append(p.Columns, ts)
	}
	p.Shards, err = shardIndex(p.Table, p.Info, ts)
	return err
}

// KeysPerRead lowers a number of keys to read at once if that takes SQL, whose parameters are limited.
func (p *Plan) KeysPerRead(n int) int {
	if p.Virtual {
		return min(n, 25)
	}
	return n
}

// RowLifetime returns for how long after its commit a scan can count on finding a row, or zero if it
// knows of no limit. A policy of no days on a column that the writer sets says nothing of that.
func (p *Plan) RowLifetime() time.Duration {
	const least = time.Hour // Spanner sweeps about once a day, so a scan that keeps up is all but safe
	expiry := p.Info.Expiry
	if p.Table.Streaming || expiry.Age == 0 && !ContainsFold(p.Info.CommitTimestamps, expiry.Column) {
		return 0
	}
	return max(expiry.Age, least+min(p.Table.PollInterval, 24*time.Hour))
}

// Supersedes reports whether the plan sends a later column with the name of one that is withheld as of a time.
func (p *Plan) Supersedes(column string, at time.Time) bool {
	return ContainsFold(p.Table.Withheld(at), column) && !ContainsFold(p.Table.Withheld(p.at), column) &&
		slices.Contains(p.Columns, column) && !slices.Contains(p.Unsent, column)
}

// Sends reports whether the data of events has a column, and not just its hash.
func (p *Plan) Sends(column string) bool {
	if p.Table.Payload != "" {
		return strings.EqualFold(column, p.Table.Payload)
	}
	return slices.Contains(p.Columns[:len(p.Read)], column) && !slices.Contains(p.Unsent, column) && !ContainsFold(p.Table.Hash, column)
}

func timestampColumn(t *Table, d dialect.Dialect, info *catalog.Table) (string, error) {
	c, exists := info.Column(t.TimestampColumn)
	if exists && slices.Contains(info.CommitTimestamps, c.Name) {
		return c.Name, nil
	}
	fix := "set timestampColumn to one that is: " + strings.Join(info.CommitTimestamps, ", ")
	if len(info.CommitTimestamps) == 0 {
		name := t.TimestampColumn
		if exists {
			name = "CommittedAt"
		}
		fix = fmt.Sprintf("the table has none, so set changeStream, or add one that every write sets: ALTER TABLE %s ADD COLUMN %s %s",
			d.Quote(info.Name), d.Quote(name), d.Pick("TIMESTAMP OPTIONS (allow_commit_timestamp=true)", "spanner.commit_timestamp"))
	}
	if !exists {
		return "", problem.New(fix, "table %s has no column %s, and a scan needs one that is a commit timestamp", t.Name, t.TimestampColumn)
	}
	return "", problem.New(fix, "column %s of table %s is not a commit timestamp", c.Name, t.Name)
}

// sqlType returns a column's declared type, except that it marks a proto and an
// enum as such: the catalog may give only their names.
func sqlType(declared string, t *spannerpb.Type) string {
	format := "%s<%s>"
	if element := t.GetArrayElementType(); element != nil {
		format, t = "ARRAY<%s<%s>>", element
	}
	if t.GetProtoTypeFqn() == "" {
		return declared
	}
	return fmt.Sprintf(format, t.Code, t.ProtoTypeFqn)
}

func isTokenList(c catalog.Column) bool {
	return strings.HasSuffix(strings.ToLower(c.Type), "tokenlist")
}

// KeyParts decodes a key that AppendKey made, and returns its parts in the order
// of the primary key. It returns nil for the key of a table of another shape.
func (p *Plan) KeyParts(key []byte) []*structpb.Value {
	stored := p.keyValues(key)
	if len(stored) == 0 {
		return nil
	}
	parts := make([]*structpb.Value, len(stored))
	for i, place := range p.keys {
		parts[slices.IndexFunc(p.Info.Key, func(k catalog.KeyPart) bool { return k.Column == p.Columns[place] })] = stored[i]
	}
	return parts
}

// Family names a type whatever its dialect and length, as in "int64" or "string[]".
func Family(sqlType string) string {
	name, array := avro.Column{Type: sqlType}.Base()
	if array {
		name += "[]"
	}
	return strings.ToLower(name)
}
