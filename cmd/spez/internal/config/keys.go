package config

import (
	"log/slog"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
)

// key describes one setting. Its flag and variable follow from its name.
type key struct {
	name, initial string
	// help is the flag's usage; the word in backquotes names its argument.
	help string
	// alias is a second, weaker variable: mostly the Java Spez's.
	alias        string
	isBool, list bool
	// lines marks a list whose items may hold commas. Its text has one item on each line.
	lines bool
	// secret keeps a refused value out of the error.
	secret bool
	// One of these checks the text and stores it.
	set      func(*Settings, string) error
	setTable func(*Table, string) error
}

// field joins a parser to the place that takes its result.
func field[S, T any](parse func(string) (T, error), place func(*S) *T) func(*S, string) error {
	return func(s *S, text string) (err error) {
		*place(s), err = parse(text)
		return err
	}
}

var keys = slices.Concat([]key{
	{name: "projectId", alias: "GOOGLE_CLOUD_PROJECT", help: "Google Cloud project `ID`, if not that of the credentials",
		set: field(resourceID, func(s *Settings) *string { return &s.ProjectID })},
	{name: "instanceName", alias: "INSTANCE_NAME", help: "Spanner instance `ID`",
		set: field(resourceID, func(s *Settings) *string { return &s.InstanceName })},
	{name: "dbName", alias: "DB_NAME", help: "source database `ID`",
		set: field(resourceID, func(s *Settings) *string { return &s.DBName })},
	{name: "tableName", alias: "TABLE_NAME", list: true, help: "`TABLES` to capture, with commas between, or * for all that changeStream watches",
		set: field(sqlNames, func(s *Settings) *[]string { return &s.tableNames })},
	{name: "stateDatabase", help: "`DATABASE` for positions and queues, if not the source: an ID or a full name",
		set: field(databaseName, func(s *Settings) *string { return &s.StateDatabase })},
	{name: "databaseRole", help: "`ROLE` for fine-grained access to the source",
		set: field(sqlName, func(s *Settings) *string { return &s.DatabaseRole })},
}, spannerKeys, []key{
	{name: "avroNamespace", alias: "AVRO_NAMESPACE", initial: "spez", help: "`NAMESPACE` of the Avro record",
		setTable: field(namespace, func(t *Table) *string { return &t.AvroNamespace })},
	{name: "format", initial: "json", help: "`FORMAT` of events: json, binary or plain; for Kafka also debezium or debezium-schema",
		setTable: setFormat},
	{name: "includeColumns", list: true, help: "send only these `COLUMNS`, and the key",
		setTable: field(sqlNames, func(t *Table) *[]string { return &t.IncludeColumns })},
	{name: "excludeColumns", list: true, help: "leave these `COLUMNS` out",
		setTable: field(sqlNames, func(t *Table) *[]string { return &t.ExcludeColumns })},
	{name: "oldValues", initial: "false", isBool: true, help: "also send the row before each change; needs a change stream",
		setTable: field(boolean, func(t *Table) *bool { return &t.OldValues })},
	{name: "timestampColumn", initial: "Timestamp", help: "commit-timestamp `COLUMN` that a scan follows",
		setTable: field(sqlName, func(t *Table) *string { return &t.TimestampColumn })},
	{name: "shardIndex", help: "`INDEX` on (shard, timestamp) to scan by, or none; by default Spez looks for one",
		setTable: field(sqlName, func(t *Table) *string { return &t.ShardIndex })},
	{name: "pollRate", alias: "POLL_RATE", initial: "1000", help: "pause between polls once caught up: milliseconds or a `DURATION`",
		setTable: field(millisOr(duration(time.Millisecond, 24*time.Hour)), func(t *Table) *time.Duration { return &t.PollRate })},
	{name: "recordLimit", alias: "RECORD_LIMIT", initial: "200", help: "most `ROWS` in a batch to the sink; no cap on throughput",
		setTable: field(integer(1, 1_000_000), func(t *Table) *int { return &t.RecordLimit })},
	{name: "startingTimestamp", alias: "STARTING_TIMESTAMP", help: "`TIME` to start from while no position is stored: RFC 3339 or now",
		setTable: setStart},
	{name: "publishToPubSub", alias: "PUBLISH_TO_PUBSUB", initial: "true", isBool: true, help: "publish to Pub/Sub; =false sends to a queue in Spanner",
		setTable: setPublish},
	{name: "sink",
		help:     "`SINK`: pubsub, queue, or a URL of kafka://, https://, postgres://, bigquery:// or opensearch://",
		setTable: setSink},
	{name: "topic", help: "Pub/Sub or Kafka `TOPIC`, if not one named after each table",
		setTable: field(anyTopic, func(t *Table) *string { return &t.Topic })},
	{name: "queue", help: "`QUEUE` that takes the events, if not <table>_queue",
		setTable: field(sqlName, func(t *Table) *string { return &t.Queue })},
	{name: "orderingLanes", initial: "16", help: "`NUMBER` of ordering keys per table; 0 turns ordering off",
		setTable: field(integer(0, 1024), func(t *Table) *int { return &t.OrderingLanes })},

	{name: "roundTimestamps", initial: "false", isBool: true,
		help:     "has no effect: a copy cuts nanoseconds, and keeps the exact time beside the row",
		setTable: field(boolean, func(*Table) *bool { return new(bool) })},
}, kafkaKeys, searchKeys, []key{
	{name: "webhookSecret", list: true, help: "`SECRETS` that sign a webhook's requests; better given as a variable",
		setTable: field(secrets, func(t *Table) *[]string { return &t.WebhookSecrets })},
	{name: "webhookHeaders", list: true, lines: true, secret: true,
		help:     "`HEADERS` for a webhook's requests, each as Name: value; better given as a variable",
		setTable: field(headers, func(t *Table) *http.Header { return &t.WebhookHeaders })},
	{name: "webhookInt64AsText", initial: "false", isBool: true,
		help:     "send a webhook integers as strings, which JavaScript does not round",
		setTable: field(boolean, func(t *Table) *bool { return &t.WebhookInt64AsText })},
	{name: "webhookServiceAccount", help: "`EMAIL` of the service account whose ID token goes to webhookAudience",
		setTable: field(email, func(t *Table) *string { return &t.WebhookServiceAccount })},
	{name: "webhookAudience", help: "send a Google ID token for this `AUDIENCE` with a webhook's requests",
		setTable: field(verbatim, func(t *Table) *string { return &t.WebhookAudience })},

	{name: "filter", help: "send only the rows for which this CEL `EXPRESSION` holds, as in row.Country == 'DE'",
		setTable: field(verbatim, func(t *Table) *string { return &t.Filter })},
	{name: "when", help: "send only the changes for which this CEL `EXPRESSION` over row, old and op holds",
		setTable: field(verbatim, func(t *Table) *string { return &t.When })},
	{name: "hashColumns", list: true, help: "send the HMAC-SHA256 of these `COLUMNS` in place of their values",
		setTable: field(sqlNames, func(t *Table) *[]string { return &t.HashColumns })},
	{name: "hashKey", help: "`SECRET` for hashColumns; better given as a variable, or by hashKeyFile",
		setTable: field(verbatim, func(t *Table) *string { return &t.HashKey })},
	{name: "hashKeyFile", help: "`FILE` that holds the hashKey",
		setTable: field(verbatim, func(t *Table) *string { return &t.HashKeyFile })},
	{name: "attributeColumns", list: true, help: "copy these `COLUMNS` to attributes",
		setTable: field(sqlNames, func(t *Table) *[]string { return &t.AttributeColumns })},
	{name: "orderingColumns", list: true, help: "keep order among all rows with equal values in these `COLUMNS`",
		setTable: field(sqlNames, func(t *Table) *[]string { return &t.OrderingColumns })},
	{name: "payloadColumn", help: "send this `COLUMN`'s text or bytes as the whole message",
		setTable: field(sqlName, func(t *Table) *string { return &t.PayloadColumn })},
	{name: "topicColumn", help: "`COLUMN` in which each row names its topic or queue",
		setTable: field(sqlName, func(t *Table) *string { return &t.TopicColumn })},
	{name: "topics", list: true, help: "the `NAMES` that topicColumn may hold",
		setTable: field(sqlNames, func(t *Table) *[]string { return &t.Topics })},

	{name: "changeStream", help: "read this change `STREAM` instead of scanning",
		set: field(sqlName, func(s *Settings) *string { return &s.ChangeStream })},
	{name: "snapshot", initial: "false", isBool: true, help: "before the change stream, send the rows that exist",
		set: field(boolean, func(s *Settings) *bool { return &s.Snapshot })},
	{name: "missingColumns", initial: "exact", help: "`POLICY` once the version that a stream's record needs has expired: exact stops, latest reads today's row",
		set: field(oneOf(map[string]bool{"exact": false, "latest": true}), func(s *Settings) *bool { return &s.LatestForMissing })},
	{name: "probeIdleTables", initial: "false", isBool: true, help: "let scanned tables that get no rows share their queries",
		set: field(boolean, func(s *Settings) *bool { return &s.ProbeIdleTables })},
	{name: "feedName", initial: "default", help: "replicas with one `NAME` share the work; another name is another feed",
		set: field(label, func(s *Settings) *string { return &s.FeedName })},
	{name: "replicaName", help: "this process's `NAME` as an owner, if not the host's",
		set: field(label, func(s *Settings) *string { return &s.ReplicaName })},
	{name: "leaseDuration", initial: "10s", help: "`DURATION` after which a silent replica loses its work",
		set: field(duration(100*time.Millisecond, time.Hour), func(s *Settings) *time.Duration { return &s.LeaseDuration })},
	{name: "checkpointInterval", initial: "1s", help: "`DURATION` between writes of the positions",
		set: field(duration(time.Millisecond, time.Hour), func(s *Settings) *time.Duration { return &s.CheckpointInterval })},
	{name: "gracePeriod", initial: "20s", help: "`DURATION` that work in flight gets after a stop signal",
		set: field(duration(time.Millisecond, time.Hour), func(s *Settings) *time.Duration { return &s.GracePeriod })},
	{name: "maxBufferBytes", help: "`SIZE` of the rows held between source and sink, such as 64MiB",
		set: field(optional(size(1<<20, 1<<40)), func(s *Settings) *int { return &s.MaxBufferBytes })},
	{name: "priority", initial: "medium", help: "Spanner `PRIORITY` of reads: low, medium or high",
		set: field(oneOf(priorities), func(s *Settings) *spannerpb.RequestOptions_Priority { return &s.Priority })},

	{name: "pubsubEndpoint", help: "regional Pub/Sub `HOST:PORT`, for replicas in several regions",
		set: field(address, func(s *Settings) *string { return &s.PubSubEndpoint })},
	{name: "subscription", help: "Pub/Sub `SUBSCRIPTION` that the rolling archiver reads",
		set: field(pubsubName("subscriptions"), func(s *Settings) *string { return &s.Subscription })},
	{name: "bucketName", alias: "BUCKET_NAME", help: "the archive: gs://bucket/prefix or a `BUCKET` name",
		set: field(optional(bucketLocation), func(s *Settings) *string { return &s.BucketName })},
	{name: "bucketRegion", alias: "BUCKET_REGION", help: "`LOCATION` in which setup creates the bucket",
		set: field(label, func(s *Settings) *string { return &s.BucketRegion })},
	{name: "function", alias: "FUNCTION", help: "`NAME` of the Cloud Run function, if one archives",
		set: field(label, func(s *Settings) *string { return &s.Function })},

	{name: "adminAddress", help: "serve probes, metrics and the console on this `HOST:PORT`",
		set: field(address, func(s *Settings) *string { return &s.AdminAddress })},
	{name: "adminToken", secret: true, help: "`SECRET` with which an operator signs in to the console; better given as a variable",
		set: field(token, func(s *Settings) *string { return &s.AdminToken })},
	{name: "googleTelemetry", initial: "false", isBool: true, help: "export to Google Cloud Trace and Monitoring",
		set: field(boolean, func(s *Settings) *bool { return &s.GoogleTelemetry })},
	{name: "logLevel", initial: "info", help: "least `LEVEL` logged: debug, info, warn or error",
		set: field(oneOf(levels), func(s *Settings) *slog.Level { return &s.LogLevel })},
	{name: "logFormat", initial: "auto", help: "log `FORMAT`: text, json, or auto for text on a terminal",
		set: field(oneOf(map[string]string{"auto": "auto", "text": "text", "json": "json"}), func(s *Settings) *string { return &s.LogFormat })},
})

var (
	priorities = map[string]spannerpb.RequestOptions_Priority{
		"low":    spannerpb.RequestOptions_PRIORITY_LOW,
		"medium": spannerpb.RequestOptions_PRIORITY_MEDIUM,
		"high":   spannerpb.RequestOptions_PRIORITY_HIGH,
	}
	levels = map[string]slog.Level{"debug": slog.LevelDebug, "info": slog.LevelInfo, "warn": slog.LevelWarn, "error": slog.LevelError}

	wordStart = regexp.MustCompile(`[A-Z]`)
	oneWord   = strings.NewReplacer("PubSub", "Pubsub", "TLS", "Tls", "CAFile", "CaFile", "API", "Api")
)

func (k *key) flag() string {
	return strings.ToLower(wordStart.ReplaceAllString(oneWord.Replace(k.name), "-$0"))
}

// join returns the text of a list.
func (k *key) join(items []string) string {
	if k.lines {
		return strings.Join(items, "\n")
	}
	return strings.Join(items, ",")
}

func (k *key) variable() string {
	return "SPEZ_" + strings.ToUpper(strings.ReplaceAll(k.flag(), "-", "_"))
}

// keyNamed returns nil if there is no such setting.
func keyNamed(name string) *key {
	for i := range keys {
		if keys[i].name == name {
			return &keys[i]
		}
	}
	return nil
}
