package speztest

import (
	"context"
	"path"
	"regexp"
	"slices"
	"strings"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// Production's limits, which the emulators do not enforce.
const (
	maxMutations      = 80_000
	maxIndexes        = 128
	maxCommitBytes    = 100 << 20
	maxRequestBytes   = 10 << 20
	maxPublishBytes   = 10_000_000
	maxPublishCount   = 1000
	maxAttributes     = 100
	maxAttributeKey   = 256
	maxAttributeValue = 1024
	maxOrderingKey    = 1024
	maxAckBytes       = 512 << 10
	maxSchemaBytes    = 300_000
)

var pubsubID = regexp.MustCompile(`^[A-Za-z][-A-Za-z0-9_.~+%]{2,254}$`)

func invalid(format string, args ...any) error {
	return status.Errorf(codes.InvalidArgument, format, args...)
}

func checkLimits(request proto.Message) error {
	switch r := request.(type) {
	case *sppb.CommitRequest, *sppb.BatchWriteRequest:
		return checkSize(r, maxCommitBytes)
	case *pubsubpb.PublishRequest:
		return checkPublish(r)
	case *pubsubpb.AcknowledgeRequest, *pubsubpb.ModifyAckDeadlineRequest:
		return checkSize(r, maxAckBytes)
	case *pubsubpb.Topic:
		return checkID(path.Base(r.Name))
	case *pubsubpb.Subscription:
		return checkID(path.Base(r.Name))
	case *pubsubpb.CreateSchemaRequest:
		if n := len(r.GetSchema().GetDefinition()); n > maxSchemaBytes {
			return invalid("The schema definition has %d bytes, and the limit is %d.", n, maxSchemaBytes)
		}
		return checkID(r.SchemaId)
	}
	return checkSize(request, maxRequestBytes)
}

func checkSize(request proto.Message, limit int) error {
	if proto.Size(request) > limit {
		return invalid("Request payload size exceeds the limit: %d bytes.", limit)
	}
	return nil
}

func checkID(id string) error {
	if !pubsubID.MatchString(id) || strings.HasPrefix(id, "goog") {
		return invalid("Invalid resource name given (name=%s).", id)
	}
	return nil
}

func checkPublish(r *pubsubpb.PublishRequest) error {
	if n := len(r.Messages); n == 0 || n > maxPublishCount {
		return invalid("The request has %d messages, and must have 1 to %d.", n, maxPublishCount)
	}
	for _, m := range r.Messages {
		switch {
		case len(m.Data) == 0 && len(m.Attributes) == 0:
			return invalid("A message must have data or at least one attribute.")
		case m.OrderingKey != r.Messages[0].OrderingKey:
			return status.Error(codes.FailedPrecondition, "All messages in one publish request must have the same ordering key.")
		case len(m.OrderingKey) > maxOrderingKey:
			return invalid("An ordering key has %d bytes, and the limit is %d.", len(m.OrderingKey), maxOrderingKey)
		case len(m.Attributes) > maxAttributes:
			return invalid("A message has %d attributes, and the limit is %d.", len(m.Attributes), maxAttributes)
		}
		for key, value := range m.Attributes {
			switch {
			case key == "" || len(key) > maxAttributeKey:
				return invalid("An attribute key has %d bytes, and must have 1 to %d.", len(key), maxAttributeKey)
			case strings.HasPrefix(key, "goog") && !strings.HasPrefix(key, "googclient_"):
				return invalid("The attribute key %q is reserved.", key)
			case len(value) > maxAttributeValue:
				return invalid("The value of attribute %q has %d bytes, and the limit is %d.", key, len(value), maxAttributeValue)
			}
		}
	}
	return checkSize(r, maxPublishBytes)
}

// checkMutations counts a commit's cells and deletes, plus one for each entry
// of a secondary index that it must touch. Production also counts defaulted
// and generated columns and the index entries of a range delete.
func (r *relay) checkMutations(ctx context.Context, req *sppb.CommitRequest) error {
	count, rows := 0, 0
	for _, m := range req.Mutations {
		_, columns, n := describeMutation(m)
		count, rows = count+n*max(len(columns), 1), rows+n
	}
	if count <= maxMutations && count+rows*maxIndexes > maxMutations {
		indexes, err := r.indexes(ctx, req.Session)
		if err != nil {
			return err
		}
		for _, m := range req.Mutations {
			table, columns, n := describeMutation(m)
			for _, indexed := range indexes[strings.ToLower(table)] {
				if m.GetUpdate() == nil || slices.ContainsFunc(columns, func(c string) bool { return slices.Contains(indexed, strings.ToLower(c)) }) {
					count += n
				}
			}
		}
	}
	if count > maxMutations {
		return invalid("The transaction contains too many mutations: %d, and the limit is %d.", count, maxMutations)
	}
	return nil
}

func describeMutation(m *sppb.Mutation) (table string, columns []string, rows int) {
	for _, w := range [...]*sppb.Mutation_Write{m.GetInsert(), m.GetUpdate(), m.GetInsertOrUpdate(), m.GetReplace()} {
		if w != nil {
			return w.Table, w.Columns, len(w.Values)
		}
	}
	d := m.GetDelete()
	return d.GetTable(), nil, max(len(d.GetKeySet().GetKeys())+len(d.GetKeySet().GetRanges()), 1)
}

// indexes returns the columns of each secondary index, by table and index, in lower case.
func (r *relay) indexes(ctx context.Context, session string) (map[string]map[string][]string, error) {
	result, err := r.client.ExecuteSql(ctx, &sppb.ExecuteSqlRequest{Session: session, Sql: `
		SELECT table_schema, table_name, index_name, column_name
		FROM information_schema.index_columns WHERE index_name != 'PRIMARY_KEY'`})
	indexes := map[string]map[string][]string{}
	for _, row := range result.GetRows() {
		text := func(i int) string { return strings.ToLower(row.Values[i].GetStringValue()) }
		table := text(1)
		if schema := text(0); schema != "" && schema != "public" {
			table = schema + "." + table
		}
		if indexes[table] == nil {
			indexes[table] = map[string][]string{}
		}
		indexes[table][text(2)] = append(indexes[table][text(2)], text(3))
	}
	return indexes, err
}
