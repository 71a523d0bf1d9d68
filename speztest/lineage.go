package speztest

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/internal/changerecord"
)

var streamFunction = regexp.MustCompile("(?i)\\bFROM\\s+(?:\"?spanner\"?\\.)?[`\"]?(read_\\w+)")

// lineage makes a change stream's family tree true.
//
// In Spanner a key passes only from a partition to its children, which is what
// keeps a row's changes in order. The emulator ignores keys: it writes to
// whichever live partition comes first, so a row hops between strangers. But it
// ends all of its partitions at once. Presenting that as a merge of all the old
// ones into each of the new ones makes every hop one from parent to child.
type lineage struct {
	relay     *relay
	session   string
	function  string
	column    *sppb.Type
	announced bool
}

// mendLineage rewrites the child records in the replies to req, if it reads a stream.
func (r *relay) mendLineage(ctx context.Context, req proto.Message, send func(proto.Message) error) func(proto.Message) error {
	query, _ := req.(*sppb.ExecuteSqlRequest)
	match := streamFunction.FindStringSubmatch(query.GetSql())
	if match == nil {
		return send
	}
	l := &lineage{relay: r, session: query.Session, function: match[1]}
	return func(reply proto.Message) error {
		m, _ := reply.(*sppb.PartialResultSet)
		if fields := m.GetMetadata().GetRowType().GetFields(); len(fields) == 1 {
			l.column = fields[0].Type
		}
		for i, v := range m.GetValues() {
			if old := l.children(v); old != nil && slices.ContainsFunc(old.Partitions, hasParent) {
				if err := l.mend(ctx, &m.Values[i], old); err != nil {
					return err
				}
			}
		}
		return send(reply)
	}
}

func hasParent(c changerecord.Child) bool { return len(c.Parents) > 0 && c.Parents[0] != "" }

// children decodes v if it is a child record, and spends little on any other.
func (l *lineage) children(v *structpb.Value) *changerecord.Children {
	if childFields(v) == nil && !strings.HasPrefix(v.GetStringValue(), `{"child_partitions_record"`) {
		return nil
	}
	if records, err := changerecord.Decode(l.column, v); err == nil && len(records) == 1 {
		return records[0].Children
	}
	return nil
}

// childFields returns the start, sequence and partitions of a GoogleSQL child record.
func childFields(v *structpb.Value) []*structpb.Value {
	for _, place := range []int{0, 2, 0} {
		list := v.GetListValue().GetValues()
		if len(list) <= place {
			return nil
		}
		v = list[place]
	}
	if fields := v.GetListValue().GetValues(); len(fields) == 3 {
		return fields
	}
	return nil
}

// mend names every new partition in the query's first child record, and none in
// its others.
func (l *lineage) mend(ctx context.Context, v **structpb.Value, old *changerecord.Children) error {
	children := []changerecord.Child{}
	if !l.announced {
		before, beforeErr := l.partitions(ctx, old.Start.Add(-time.Microsecond))
		after, afterErr := l.partitions(ctx, old.Start)
		if err := errors.Join(beforeErr, afterErr); err != nil {
			return err
		}
		ended := slices.DeleteFunc(slices.Clone(before), func(token string) bool { return slices.Contains(after, token) })
		for _, token := range after {
			if !slices.Contains(before, token) {
				children = append(children, changerecord.Child{Token: token, Parents: ended})
			}
		}
		l.announced = true
	}
	if fields := childFields(*v); fields != nil {
		fields[2] = list(children, func(c changerecord.Child) *structpb.Value {
			return structpb.NewListValue(&structpb.ListValue{Values: []*structpb.Value{structpb.NewStringValue(c.Token), list(c.Parents, structpb.NewStringValue)}})
		})
		return nil
	}
	var record map[string]map[string]json.RawMessage
	err := json.Unmarshal([]byte((*v).GetStringValue()), &record)
	if err == nil {
		record["child_partitions_record"]["child_partitions"], err = json.Marshal(children)
	}
	text, marshalErr := json.Marshal(record)
	*v = structpb.NewStringValue(string(text))
	return errors.Join(err, marshalErr)
}

func list[T any](elements []T, convert func(T) *structpb.Value) *structpb.Value {
	values := make([]*structpb.Value, len(elements))
	for i, e := range elements {
		values[i] = convert(e)
	}
	return structpb.NewListValue(&structpb.ListValue{Values: values})
}

// partitions returns the tokens of the partitions that were live at a time.
func (l *lineage) partitions(ctx context.Context, at time.Time) (tokens []string, err error) {
	sql := "SELECT ChangeRecord FROM `%s`('%s', NULL, NULL, 1000)"
	if l.column.GetCode() == sppb.TypeCode_JSON {
		sql = `SELECT * FROM spanner."%s"('%s'::timestamptz, NULL::timestamptz, NULL::text, 1000, NULL::text[])`
	}
	records, _, err := l.relay.records(ctx, l.session, fmt.Sprintf(sql, l.function, at.Format(time.RFC3339Nano)))
	for _, r := range records {
		if r.Children != nil {
			for _, child := range r.Children.Partitions {
				tokens = append(tokens, child.Token)
			}
		}
	}
	return tokens, err
}
