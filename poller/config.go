package poller

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/spez/spez/event"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/store"
)

// Config configures a [Poller]. A zero field takes its default.
type Config struct {
	// Source is the database to read. It is required, and is only ever read
	// unless it also holds the state.
	Source *spanner.Client
	// State is the database that holds the state tables. The default is Source.
	// Each open partition of a change stream takes one of a client's 400 or so calls,
	// so with hundreds of them give Source more channels, and State its own client.
	State *spanner.Client
	// Tables are the tables to capture. At least one is required.
	Tables []Table
	// Sink takes the events of tables that have no Sink of their own. Run and
	// Resend need one.
	Sink Sink

	// Feed names the positions. Replicas with one name share the work, and
	// another name starts afresh. The default is "default".
	Feed string
	// Replica is how this process appears as an owner, before a suffix that is
	// new for each run. The default is the host's name.
	Replica string

	// ChangeStream, if set, is read in place of scanning the tables. If a sink keeps
	// a copy, the default is the one that [copysink.Stream] names, and Snapshot is implied.
	ChangeStream string
	// Snapshot sends the rows that a table already holds when the feed first
	// reads it from ChangeStream.
	Snapshot bool
	// MissingColumns says what to do about columns that a stream's record lacks, once
	// Spanner no longer has the row as of that commit. The default is [Exact].
	MissingColumns MissingColumns
	// ProbeIdleTables lets up to 20 scanned tables that get no rows share one query. A busy table
	// polls as ever. An idle one's next row can come up to half a poll interval later, and two round trips.
	ProbeIdleTables bool
	// Once makes Run return when every position has passed the time it began.
	Once bool

	// LeaseDuration is how long a silent replica keeps its units. The default
	// is 10 seconds, and the least is 100 milliseconds. A replica whose commits
	// take more than a third of it takes a longer lease, and says so.
	LeaseDuration time.Duration
	// CheckpointInterval is how often positions are stored, and so how much a
	// crash repeats. The default is one second. A quarter of LeaseDuration is
	// used if that is less.
	CheckpointInterval time.Duration
	// GracePeriod is how long a stop waits for the sink to confirm what has
	// been read. The default is 20 seconds.
	GracePeriod time.Duration
	// MaxBufferBytes bounds the events that all tables together have read and
	// the sink has not confirmed. One batch at a time may pass outside it, so
	// that a row of any size gets through. The default is 32 MiB.
	MaxBufferBytes int
	// Priority is the priority of reads of the tables. The default is medium.
	Priority spannerpb.RequestOptions_Priority

	// OnTake is called before this replica starts on a unit. OnRelease is called
	// when it has stopped sending for one. Calls for different units may
	// overlap, and hold up only their own unit.
	OnTake    func(Unit)
	OnRelease func(Unit, ReleaseReason)

	// Logger, TracerProvider and MeterProvider default to the global ones.
	Logger         *slog.Logger
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
}

// MissingColumns is a choice for [Config.MissingColumns].
type MissingColumns string

// The choices.
const (
	Exact  MissingColumns = "exact"  // stop the feed, and name the ways out
	Latest MissingColumns = "latest" // read today's row, and mark the event approximate
)

// NoShards is the [Table.ShardIndex] that keeps a table's scan in one unit.
const NoShards = "none"

// AllTables is the [Table.Name] that stands for every table that the change stream watches,
// now or later, but Spez's own and those with an entry of their own. A table that is
// dropped, or no longer watched, gets a [Gap] and holds up no other.
const AllTables = "*"

// Table configures one table. A zero field takes its default.
type Table struct {
	// Name is required. A table in a named schema is "schema.table". See also [AllTables].
	Name string
	// IncludeColumns, if set, lists the only columns to send. ExcludeColumns lists
	// columns not to send. Key columns are always sent, so hash one that is secret. A column that the table
	// lacks is refused as misspelt, unless the feed has had it.
	IncludeColumns, ExcludeColumns []string
	// OldValues adds the whole row before each update and delete, from any change stream.
	OldValues bool
	// Namespace is the Avro namespace. The default is "spez".
	Namespace string
	// Format is the encoding of events. The default is [event.JSON].
	Format event.Format

	// Filter picks the rows to send. From a stream, a row that comes to match is an insert,
	// and one that stops matching is a delete. A scan sends nothing for the second.
	// When its Text changes, a stream's feed brings the consumer to the new set of rows.
	Filter Condition
	// When picks among the changes that Filter leaves, and rewrites none.
	When Condition
	// HashColumns are sent as their HMAC-SHA256 under HashKey, in hex. A feed is tied to its
	// key until [Feed.SwitchSink]. Only Run, Resend, Check, SwitchSink and Preview need it.
	HashColumns []string
	HashKey     []byte
	// AttributeColumns are copied to attributes of the same names. See [event.Event.Extra].
	AttributeColumns []string
	// OrderingColumns choose the lane and the queue's group, in place of the key. A scan keeps commit
	// order among all rows with equal values there. A row must keep its values.
	OrderingColumns []string
	// PayloadColumn makes an event's data that column alone, in the [event.Raw] format. Deletes send nothing.
	PayloadColumn string
	// TopicColumn holds the name of each row's sink among Topics, which take the place of Sink.
	// Any other value rejects the row.
	TopicColumn string
	Topics      map[string]Sink
	// Embed makes each event a document, with the rows of other tables that belong to its row.
	Embed []Embed

	// Start is the position to begin after while none is stored, and StartNow
	// begins at Spanner's present time. The default is the beginning. A change
	// stream begins at the earliest start of its tables, or with a snapshot.
	Start    time.Time
	StartNow bool

	// TimestampColumn is the commit-timestamp column that a scan goes by. The
	// default is "Timestamp".
	TimestampColumn string
	// PollInterval is a scan's pause once it has caught up. The default is one
	// second.
	PollInterval time.Duration
	// ShardIndex names an index on (an INT64 column, TimestampColumn) to scan
	// by, or is [NoShards]. By default such an index is used if its first column
	// is generated or has "shard" in its name, unless OrderingLanes is 1.
	ShardIndex string

	// Sink overrides [Config.Sink].
	Sink Sink
	// BatchSize is the most events in a [Batch]. The default is 200, which
	// stands for 1,000 with a copy. No batch exceeds 1,000 events, whatever this says.
	BatchSize int
	// OrderingLanes is the number of ordering keys, and of batches in flight for
	// each unit. The default is 16. With 1, a scan sends rows in commit order.
	OrderingLanes int
	// Unordered leaves batches without an ordering key.
	Unordered bool
}

const (
	defaultBatchSize = 200
	maxBatchSize     = 1000 // Pub/Sub's limit, and far inside a commit's
	maxLanes         = 1024
	minLease         = 100 * time.Millisecond
)

var (
	feedName  = regexp.MustCompile(`^[A-Za-z0-9_.-]{1,128}$`)
	tableName = regexp.MustCompile(`^(\w{1,128}\.)?\w{1,128}$`)
)

func (c Config) withDefaults() Config {
	c.State = cmp.Or(c.State, c.Source)
	c.MissingColumns = cmp.Or(c.MissingColumns, Exact)
	c.Feed = cmp.Or(c.Feed, defaultFeed)
	host, _ := os.Hostname() // the name is only for people to read
	c.Replica = cmp.Or(c.Replica, host, "spez")
	c.LeaseDuration = cmp.Or(c.LeaseDuration, 10*time.Second)
	c.CheckpointInterval = min(cmp.Or(c.CheckpointInterval, time.Second), c.LeaseDuration/4)
	c.GracePeriod = cmp.Or(c.GracePeriod, 20*time.Second)
	c.MaxBufferBytes = cmp.Or(c.MaxBufferBytes, 32<<20)
	c.Priority = cmp.Or(c.Priority, spannerpb.RequestOptions_PRIORITY_MEDIUM)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	c.TracerProvider = cmp.Or(c.TracerProvider, otel.GetTracerProvider())
	c.MeterProvider = cmp.Or(c.MeterProvider, otel.GetMeterProvider())

	tables := make([]Table, len(c.Tables))
	for i, t := range c.Tables {
		t.Namespace = cmp.Or(t.Namespace, "spez")
		t.Format = cmp.Or(t.Format, event.JSON)
		t.TimestampColumn = cmp.Or(t.TimestampColumn, "Timestamp")
		t.PollInterval = cmp.Or(t.PollInterval, time.Second)
		t.BatchSize = min(cmp.Or(t.BatchSize, defaultBatchSize), maxBatchSize)
		t.OrderingLanes = cmp.Or(t.OrderingLanes, event.DefaultLanes)
		if len(t.Topics) > 0 {
			t.Sink = t.sinks()[0] // it stands for the kind of them all
		} else if t.Sink == nil {
			t.Sink = c.Sink
		}
		t.Format = cmp.Or(Describe(t.Sink, t.Name).Format, t.Format)
		if t.PayloadColumn != "" {
			t.Format = event.Raw
		}
		tables[i] = t
	}
	c.Tables = tables
	return c.withCopyDefaults()
}

func (c Config) validate() error {
	switch {
	case c.Source == nil:
		return errors.New("Config.Source is required")
	case len(c.Tables) == 0:
		return errors.New("Config.Tables is empty: name at least one table")
	case !feedName.MatchString(c.Feed):
		return fmt.Errorf("Config.Feed %q must be up to 128 letters, digits and _.-", c.Feed)
	case c.Snapshot && c.ChangeStream == "":
		return errors.New("Config.Snapshot needs Config.ChangeStream: a scan sends existing rows anyway")
	case c.MissingColumns != Exact && c.MissingColumns != Latest:
		return fmt.Errorf("Config.MissingColumns must be %q or %q", Exact, Latest)
	case c.LeaseDuration < minLease:
		return fmt.Errorf("Config.LeaseDuration must be at least %v", minLease)
	case c.CheckpointInterval < 0 || c.GracePeriod < 0 || c.MaxBufferBytes < 0:
		return errors.New("Config.CheckpointInterval, GracePeriod and MaxBufferBytes must not be negative")
	}
	seen := map[string]bool{}
	for _, t := range c.Tables {
		if err := t.validate(); err != nil {
			return fmt.Errorf("table %q: %w", t.Name, err)
		}
		if t.OldValues && c.ChangeStream == "" {
			return fmt.Errorf("table %q: old values need a change stream, since a scan sees only a row's latest version", t.Name)
		}
		if t.Name == AllTables && c.ChangeStream == "" {
			return errors.New(`table "*" needs a change stream, and stands for the tables that it watches`)
		}
		if seen[catalog.Fold(t.Name)] {
			return fmt.Errorf("table %q is listed twice", t.Name)
		}
		seen[catalog.Fold(t.Name)] = true
		if sink, ok := t.Sink.(TxSink); ok && sink.Database() != c.State.DatabaseName() {
			return fmt.Errorf("table %q: its sink writes to %s, but must commit with the positions in %s: give it the client of Config.State",
				t.Name, sink.Database(), c.State.DatabaseName())
		}
		if c.ChangeStream != "" && t.transactional() != c.Tables[0].transactional() {
			return errors.New("the tables of a change stream share its positions, so all or none must use the queue (a TxSink): give the others a feed of their own")
		}
	}
	return nil
}

func (t Table) validate() error {
	switch {
	case t.Name == AllTables && len(t.IncludeColumns)+len(t.ExcludeColumns) > 0:
		return errors.New("a list of columns is for one table: give that table an entry of its own")
	case t.Name != AllTables && !tableName.MatchString(t.Name):
		return errors.New("Table.Name must be letters, digits and underscores, after a schema and a dot if there is one")
	case store.IsTable(t.Name):
		return errors.New("it is one of Spez's own tables, and capturing it would feed on itself")
	case len(t.IncludeColumns) > 0 && len(t.ExcludeColumns) > 0:
		return errors.New("set Table.IncludeColumns or Table.ExcludeColumns, not both")
	case t.StartNow && !t.Start.IsZero():
		return errors.New("set Table.Start or Table.StartNow, not both")
	case t.PollInterval < 0 || t.BatchSize < 0:
		return errors.New("Table.PollInterval and BatchSize must not be negative")
	case t.OrderingLanes < 0 || t.OrderingLanes > maxLanes:
		return fmt.Errorf("Table.OrderingLanes must be between 1 and %d", maxLanes)
	}
	_, err := event.ParseFormat(string(t.Format))
	return cmp.Or(err, t.validateShaping(), t.validateCopy())
}

func (t Table) transactional() bool {
	_, ok := t.Sink.(TxSink)
	return ok
}

// inCommitOrder reports whether a scan owes its sink the order of commits.
func (t Table) inCommitOrder() bool {
	return t.OrderingLanes == 1 && !t.Unordered || len(t.OrderingColumns) > 0
}

// callTimeout bounds one attempt to send a batch, and any other slow call.
func (c Config) callTimeout() time.Duration { return max(6*c.LeaseDuration, 10*time.Second) }
