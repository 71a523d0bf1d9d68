// Package feed builds the poller and the sinks that the settings describe, and
// reports on them for the commands and the console.
package feed

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/spez/spez/cmd/spez/internal/clients"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/expression"
	"github.com/spez/spez/event"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/queue"
)

// Config describes a Feed. Settings and Clients are required.
type Config struct {
	Settings *config.Settings
	Clients  *clients.Set
	// Sinks connects the sinks too. Without them a Feed can do all but send.
	Sinks bool
	// HashKeys reads the keys for hashColumns, as Sinks does too.
	HashKeys bool
	// NoRows promises that no row will be read, so that a check needs no key for hashColumns.
	NoRows bool
	// Once is as in [poller.Config].
	Once bool

	Logger         *slog.Logger
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
}

// Feed is the poller of the configured feed.
type Feed struct {
	*poller.Poller
	cfg    Config
	queues []*queue.Queue
}

// New makes no call to any service.
func New(cfg Config) (*Feed, error) {
	s := cfg.Settings
	if err := s.NeedTables(); err != nil {
		return nil, err
	}
	pc := poller.Config{
		Feed: s.FeedName, Replica: s.ReplicaName, ChangeStream: s.ChangeStream, Snapshot: s.Snapshot, ProbeIdleTables: s.ProbeIdleTables, Once: cfg.Once,
		LeaseDuration: s.LeaseDuration, CheckpointInterval: s.CheckpointInterval, GracePeriod: s.GracePeriod,
		MaxBufferBytes: s.MaxBufferBytes, Priority: s.Priority,
		Logger: cfg.Logger, TracerProvider: cfg.TracerProvider, MeterProvider: cfg.MeterProvider,
	}
	if s.LatestForMissing {
		pc.MissingColumns = poller.Latest
	}
	var err error
	if pc.Source, err = cfg.Clients.Source(); err != nil {
		return nil, err
	}
	if pc.State, err = cfg.Clients.State(); err != nil {
		return nil, err
	}
	for _, t := range s.Tables {
		table, err := cfg.table(t)
		if err != nil {
			return nil, err
		}
		pc.Tables = append(pc.Tables, table)
	}
	f := &Feed{cfg: cfg}
	for _, name := range Queues(s.Tables) {
		q, err := queue.New(queue.Config{Client: pc.State, Name: name, Logger: cfg.Logger, MeterProvider: cfg.MeterProvider})
		if err != nil {
			return nil, &config.Error{Problems: []string{err.Error()}}
		}
		f.queues = append(f.queues, q)
	}
	if f.Poller, err = poller.New(pc); err != nil {
		return nil, &config.Error{Problems: []string{err.Error()}}
	}
	return f, nil
}

func (c Config) table(t config.Table) (table poller.Table, err error) {
	table = pollerTable(t)
	// These sinks decode the events, and binary is the format that holds every value.
	if t.SinkURL != "" && (t.Sink != config.KafkaSink || t.Kafka.Registry != "") {
		table.Format = event.Binary
	}
	table.OldValues = t.OldValues || t.Kafka.Debezium && c.Settings.ChangeStream != "" && len(t.Embed) == 0
	if table.Filter, err = expression.Filter(t.Filter); err != nil {
		return table, &config.Error{Problems: []string{fmt.Sprintf("the filter of table %s is wrong %v", t.Name, err)}}
	}
	if table.When, err = expression.When(t.When); err != nil {
		return table, &config.Error{Problems: []string{fmt.Sprintf("when of table %s is wrong %v", t.Name, err)}}
	}
	if table.Embed, err = embedsOf(t.Name, t.Embed); err != nil {
		return table, err
	}
	if table.HashKey, err = c.hashKey(t); err != nil {
		return table, err
	}
	sinks := map[string]poller.Sink{}
	for topic := range t.Routes() {
		sinks[topic] = nil
	}
	if c.Sinks {
		sinks, err = NewSinks(c.Clients, t)
	}
	if table.Sink = sinks[""]; t.TopicColumn != "" {
		table.Topics = sinks
	}
	return table, err
}

func (c Config) hashKey(t config.Table) ([]byte, error) {
	type source struct{ hashKey, hashKeyFile string }
	switch {
	case !t.Hashes():
	case c.Sinks, c.HashKeys: // a file is read once for all tables, since it may be a pipe
		return clients.Shared(c.Clients, source{t.HashKey, t.HashKeyFile}, t.ReadHashKey)
	case c.NoRows:
		return []byte(rand.Text()), nil
	}
	return nil, nil
}

func pollerTable(t config.Table) poller.Table {
	return poller.Table{
		Name: t.Name, Namespace: t.AvroNamespace, TimestampColumn: t.TimestampColumn, Format: t.Format,
		PollInterval: t.PollRate, BatchSize: t.RecordLimit, OrderingLanes: t.OrderingLanes, Unordered: t.OrderingLanes == 0,
		Start: t.Start, StartNow: t.StartNow, IncludeColumns: t.IncludeColumns, ExcludeColumns: t.ExcludeColumns, ShardIndex: t.ShardIndex, OldValues: t.OldValues,
		HashColumns: t.HashColumns, AttributeColumns: t.AttributeColumns, OrderingColumns: t.OrderingColumns, PayloadColumn: t.PayloadColumn, TopicColumn: t.TopicColumn,
	}
}

// Run captures as [poller.Poller.Run] does. Meanwhile it reports the depth of
// the feed's queues, which matters most when they have lost their receivers.
func (f *Feed) Run(ctx context.Context) error {
	for _, q := range f.queues {
		stop, err := q.ObserveDepth()
		if err != nil {
			return err
		}
		defer stop()
	}
	return f.Poller.Run(ctx)
}
