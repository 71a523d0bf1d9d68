// Package config turns flags, variables and the settings file into checked
// Settings.
package config

import (
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/cmd/spez/internal/brief"
	"github.com/spez/spez/event"
)

const (
	// maxTables and maxNameLength are Spanner's limits.
	maxTables     = 5000
	maxNameLength = 128
	// maxProblems bounds a message, and the search for near misses that goes into it.
	maxProblems = 20
)

// Settings holds every setting, checked and with its default filled in. The
// list in keys.go says what each means.
type Settings struct {
	ProjectID     string // empty if only the credentials can tell
	InstanceName  string
	DBName        string
	StateDatabase string // empty for the source; else an ID or a full name
	DatabaseRole  string
	Spanner       Spanner

	// Tables has an entry for each table of tableName, with the tables block applied.
	Tables []Table
	// Defaults is what holds for a table that the tables block does not name.
	Defaults Table

	FeedName           string
	ReplicaName        string
	ChangeStream       string
	Snapshot           bool
	ProbeIdleTables    bool
	LatestForMissing   bool // missingColumns is latest
	LeaseDuration      time.Duration
	CheckpointInterval time.Duration
	GracePeriod        time.Duration
	MaxBufferBytes     int
	Priority           spannerpb.RequestOptions_Priority

	PubSubEndpoint string
	Subscription   string
	BucketName     string
	BucketRegion   string
	Function       string

	AdminAddress    string
	AdminToken      string
	GoogleTelemetry bool
	LogLevel        slog.Level
	LogFormat       string // auto, text or json

	tableNames []string
	blocks     map[string]Table // the tables block, by lower-case name
}

// Table holds the settings that may differ from table to table.
type Table struct {
	Name            string
	AvroNamespace   string
	TimestampColumn string
	Format          event.Format
	PollRate        time.Duration
	RecordLimit     int
	OrderingLanes   int
	Start           time.Time // zero for the beginning
	StartNow        bool
	IncludeColumns  []string
	ExcludeColumns  []string
	OldValues       bool
	ShardIndex      string // empty to find one, or "none"
	Sink            string // what publishToPubSub comes to, unless sink is set
	Topic           string // empty for one named after the table
	Queue           string // likewise

	SinkURL               string // it may hold a password
	Kafka                 Kafka
	Search                SearchServer
	WebhookSecrets        []string
	WebhookHeaders        http.Header
	WebhookAudience       string
	WebhookServiceAccount string
	WebhookInt64AsText    bool

	Filter, When                      string // CEL
	HashColumns                       []string
	HashKey, HashKeyFile              string
	AttributeColumns, OrderingColumns []string
	PayloadColumn, TopicColumn        string
	Topics                            []string // topics or queues
	Embed                             []Embed
}

// Error reports settings that are missing or wrong.
type Error struct {
	// Problems each name a setting, where it was set, and what would be right.
	Problems []string
}

func (e *Error) Error() string { return strings.Join(e.Problems, "\n") }

func asError(problems []string) error {
	if len(problems) == 0 {
		return nil
	}
	if len(problems) > maxProblems {
		problems = append(problems[:maxProblems], "and more: mend these first")
	}
	for i, problem := range problems {
		problems[i] = brief.Message(problem)
	}
	return &Error{problems}
}

// Missing returns the error for settings that a command needs and nobody set.
func Missing(names ...string) error {
	var problems []string
	for _, name := range names {
		k := keyNamed(name)
		problems = append(problems, fmt.Sprintf("%s is not set: pass --%s, set %s, or add it to %s", name, k.flag(), k.variable(), DefaultFile))
	}
	return asError(problems)
}

// NeedDatabase checks that the source database is named.
func (s *Settings) NeedDatabase() error { return Missing(s.unsetDatabase()...) }

// NeedTables checks that the source database and at least one table are named.
func (s *Settings) NeedTables() error {
	unset := s.unsetDatabase()
	if len(s.Tables) == 0 {
		unset = append(unset, "tableName")
	}
	return Missing(unset...)
}

func (s *Settings) unsetDatabase() (unset []string) {
	if s.InstanceName == "" {
		unset = append(unset, "instanceName")
	}
	if s.DBName == "" {
		unset = append(unset, "dbName")
	}
	return unset
}

// AllTables is the tableName that stands for every table that the change stream watches.
const AllTables = "*"

// HasAllTables reports whether tableName has [AllTables].
func (s *Settings) HasAllTables() bool { return slices.Contains(s.tableNames, AllTables) }

// Table returns the settings of any table, whether tableName has it or not.
func (s *Settings) Table(name string) Table {
	t, ok := s.blocks[Fold(name)]
	if !ok {
		t, ok = s.blocks[AllTables]
	}
	if !ok {
		t = s.Defaults
	}
	t.Name = name
	return t
}

// conflicts finds settings that are each valid and do not go together.
func (s *Settings) conflicts() (problems []string) {
	problems = s.Spanner.conflicts()
	if s.Snapshot && s.ChangeStream == "" {
		problems = append(problems, "snapshot needs changeStream: a scan already sends the rows that exist")
	}
	if len(s.Tables) == 0 {
		problems = append(problems, s.Defaults.topicConflicts()...)
	}
	for _, t := range s.Tables {
		problems = slices.Concat(problems, t.conflicts(), s.kafkaConflicts(t), t.topicConflicts())
		switch {
		case t.Name != AllTables:
		case len(t.IncludeColumns)+len(t.ExcludeColumns) > 0:
			problems = append(problems, `tableName "*" cannot take includeColumns or excludeColumns: put each table's list in the tables block`)
		case t.TopicColumn != "":
		case t.Sink == PubSub && t.Topic == "":
			problems = append(problems, `tableName "*" needs one topic for all tables, since a new table's own topic would have no subscriber: set topic`)
		case t.Sink == Queue && t.Queue == "":
			problems = append(problems, `tableName "*" needs one queue for all tables, since a new table's own queue would not exist: set queue`)
		}
	}
	return problems
}

// conflicts finds the table's own settings that do not go together.
func (t Table) conflicts() (problems []string) {
	refuse := func(holds bool, format string) {
		if holds {
			problems = append(problems, fmt.Sprintf(format, t.Name))
		}
	}
	refuse(len(t.IncludeColumns) > 0 && len(t.ExcludeColumns) > 0,
		"table %s has both includeColumns and excludeColumns: keep one")
	refuse(t.HashKey != "" && t.HashKeyFile != "", "table %s has both hashKey and hashKeyFile: keep one")
	refuse((t.TopicColumn == "") != (len(t.Topics) == 0), "table %s needs both topicColumn and topics, or neither")
	if t.Sink == Search {
		refuse((t.Search.User == "") != (t.Search.Password == ""),
			"table %s: searchUser and searchPassword go together")
		refuse(t.Search.User != "" && t.Search.APIKey != "", "table %s: keep one of searchUser and searchAPIKey")
	}
	refuse(t.WebhookServiceAccount != "" && t.WebhookAudience == "",
		"table %s: webhookServiceAccount needs webhookAudience")
	refuse(t.TopicColumn != "" && (t.Sink == Webhook || t.IsCopy()),
		"table %s: topicColumn needs Pub/Sub, queues or Kafka")
	return problems
}
