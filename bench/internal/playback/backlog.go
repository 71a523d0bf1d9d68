package playback

import (
	"bytes"
	"fmt"
	"strconv"
	"time"

	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
)

// Marker is a text that one real row must hold. A reply that has the row, or its change, gets
// the backlog in front of it. Thus all that a reader asks besides has a true answer.
const Marker = "the end of the backlog"

// Backlog is prepared rows.
type Backlog struct {
	// rows has the values of each as they are in a reply, which has at least so many bytes of them.
	rows       [][]byte
	replyBytes int
}

// Rows prepares the rows of a table whose keys are 0 to n-1. Each value is text, as on the wire.
func Rows(n int, row func(key int) []string) *Backlog {
	b := &Backlog{replyBytes: 256 << 10}
	for key := range n {
		var values []*structpb.Value
		for _, text := range row(key) {
			values = append(values, structpb.NewStringValue(text))
		}
		b.add(values...)
	}
	return b
}

// firstRow returns the key at which a read of the table of [Rows] begins.
func firstRow(keys *sppb.KeySet) int {
	if len(keys.Ranges) == 0 || len(keys.Ranges[0].GetStartOpen().GetValues()) == 0 {
		return 0
	}
	after, _ := strconv.Atoi(keys.Ranges[0].GetStartOpen().Values[0].GetStringValue()) // or it is another table
	return after + 1
}

// Records prepares commits in a change stream in GoogleSQL, a microsecond apart, that end before a real record.
// Each has so many records, which are like that one but for their time, their transaction and their changes.
func Records(
	commits, each int, like *structpb.Value, changes func(record int) (keys, newValues []string),
) (*Backlog, error) {
	const commitTime, sequence, transactionID, mods, records = 0, 1, 2, 6, 9
	b, row := new(Backlog), proto.CloneOf(like)
	record := row
	for range 3 { // an array of structs, whose first field is an array of change records
		record = record.GetListValue().Values[0]
	}
	fields := record.GetListValue().Values
	end, err := time.Parse(time.RFC3339Nano, fields[commitTime].GetStringValue())
	if err != nil {
		return nil, err
	}
	fields[records] = structpb.NewStringValue(strconv.Itoa(each))
	for i := range commits * each {
		at := end.Add(time.Duration(i/each-commits) * time.Microsecond)
		fields[sequence] = structpb.NewStringValue(fmt.Sprintf("%08d", i%each))
		fields[commitTime] = structpb.NewStringValue(at.Format(time.RFC3339Nano))
		fields[transactionID] = structpb.NewStringValue(fmt.Sprintf("%028d", i/each))
		var list []any
		keys, values := changes(i)
		for k := range keys {
			list = append(list, []any{keys[k], values[k], "{}"})
		}
		if fields[mods], err = structpb.NewValue(list); err != nil {
			return nil, err
		}
		b.add(row)
	}
	return b, nil
}

func (b *Backlog) add(values ...*structpb.Value) {
	wire, _ := proto.Marshal(&sppb.PartialResultSet{Values: values}) // the text is valid
	b.rows = append(b.rows, wire)
}

// play sends a reply. If that has the [Marker], the rows from the first go before it.
func (b *Backlog) play(call grpc.ServerStream, reply *sppb.PartialResultSet, first int) error {
	if wire, err := proto.Marshal(reply); err != nil || !bytes.Contains(wire, []byte(Marker)) {
		return call.SendMsg(reply)
	}
	var values []byte
	for i := first; i < len(b.rows); i++ {
		if values = append(values, b.rows[i]...); len(values) < b.replyBytes && i < len(b.rows)-1 {
			continue
		}
		// Google's client passes rows on only once it has a new resume token.
		part := &sppb.PartialResultSet{Metadata: reply.Metadata, ResumeToken: fmt.Append(nil, "played ", i)}
		part.ProtoReflect().SetUnknown(values)
		if err := call.SendMsg(part); err != nil {
			return err
		}
		reply.Metadata, values = nil, values[:0]
	}
	return call.SendMsg(reply)
}
