package changerecord

import (
	"encoding/base64"
	"encoding/json"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// fromProto decodes a row of a stream with mutable key ranges.
func fromProto(text string) (r Record, err error) {
	var m spannerpb.ChangeStreamRecord
	wire, err := base64.StdEncoding.DecodeString(text)
	if err == nil {
		err = proto.Unmarshal(wire, &m)
	}
	if err != nil {
		return r, err
	}
	if change := m.GetDataChangeRecord(); change != nil {
		r.Change, err = changeFromProto(change)
	} else if beat := m.GetHeartbeatRecord(); beat != nil {
		r.Heartbeat = &Heartbeat{Time: timeOf(beat.Timestamp)}
	} else if start := m.GetPartitionStartRecord(); start != nil {
		r.Start = &Start{Time: timeOf(start.StartTimestamp), Tokens: start.PartitionTokens}
	} else if end := m.GetPartitionEndRecord(); end != nil {
		r.End = &End{Time: timeOf(end.EndTimestamp)}
	} else if move := m.GetPartitionEventRecord(); move != nil {
		r.Move = &Move{Time: timeOf(move.CommitTimestamp)}
		for _, in := range move.MoveInEvents {
			r.Move.From = append(r.Move.From, in.SourcePartitionToken)
		}
		for _, out := range move.MoveOutEvents {
			r.Move.To = append(r.Move.To, out.DestinationPartitionToken)
		}
	}
	return r, err
}

func timeOf(t *timestamppb.Timestamp) time.Time {
	if t == nil {
		return time.Time{}
	}
	return t.AsTime()
}

// changeFromProto spells types and values as JSON, as other streams do, so that all take one path from here.
func changeFromProto(m *spannerpb.ChangeStreamRecord_DataChangeRecord) (_ *Change, err error) {
	c := &Change{
		CommitTime: timeOf(m.CommitTimestamp), Sequence: m.RecordSequence, Transaction: m.ServerTransactionId, Tag: m.TransactionTag,
		Table: m.Table, ModType: m.ModType.String(), CaptureType: m.ValueCaptureType.String(), Records: int64(m.NumberOfRecordsInTransaction),
	}
	marshal := func(v any) JSON {
		text, failed := json.Marshal(v)
		if failed != nil {
			err = failed
		}
		return JSON(text)
	}
	object := func(values []*spannerpb.ChangeStreamRecord_DataChangeRecord_ModValue) JSON {
		byName := make(map[string]any, len(values))
		for _, v := range values {
			if i := int(v.ColumnMetadataIndex); i < 0 || i >= len(c.Columns) {
				err = errMalformed
			} else {
				byName[c.Columns[i].Name] = v.Value.AsInterface()
			}
		}
		return marshal(byName)
	}
	for _, column := range m.ColumnMetadata {
		c.Columns = append(c.Columns, Column{Name: column.Name, Type: marshal(typeFromProto(column.Type)), Key: column.IsPrimaryKey, Ordinal: column.OrdinalPosition})
	}
	for _, mod := range m.Mods {
		c.Mods = append(c.Mods, Mod{Keys: object(mod.Keys), NewValues: object(mod.NewValues), OldValues: object(mod.OldValues)})
	}
	return c, err
}

func typeFromProto(t *spannerpb.Type) *Type {
	if t == nil {
		return nil
	}
	return &Type{Code: t.Code.String(), Element: typeFromProto(t.ArrayElementType), Proto: t.ProtoTypeFqn}
}
