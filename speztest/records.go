package speztest

import (
	"encoding/base64"
	"encoding/json"
	"errors"

	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/tidwall/gjson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/spez/spez/internal/changerecord"
)

// rowType returns the type of the query's one column, given the emulator's.
func (q *streamQuery) rowType(emulated *sppb.Type) *sppb.Type {
	switch {
	case !q.mutable:
		return emulated
	case q.postgreSQL:
		return &sppb.Type{Code: sppb.TypeCode_BYTES}
	}
	return &sppb.Type{Code: sppb.TypeCode_PROTO, ProtoTypeFqn: string(proto.MessageName(&sppb.ChangeStreamRecord{}))}
}

// encode returns a record as the query's row.
func (q *streamQuery) encode(emulated *sppb.Type, r changerecord.Record) (*structpb.Value, error) {
	if !q.mutable {
		text, err := json.Marshal(r)
		return asType(emulated, gjson.ParseBytes(text)), err
	}
	m, err := asProto(q.token, r)
	wire, marshalErr := proto.Marshal(m)
	return structpb.NewStringValue(base64.StdEncoding.EncodeToString(wire)), errors.Join(err, marshalErr)
}

// asType turns JSON into a value of a type. What is missing becomes NULL or an empty array.
func asType(t *sppb.Type, v gjson.Result) *structpb.Value {
	switch {
	case t.Code == sppb.TypeCode_ARRAY:
		return list(v.Array(), func(e gjson.Result) *structpb.Value { return asType(t.ArrayElementType, e) })
	case t.Code == sppb.TypeCode_STRUCT:
		return list(t.StructType.Fields, func(f *sppb.StructType_Field) *structpb.Value { return asType(f.Type, v.Get(f.Name)) })
	case v.Type == gjson.Null:
		return structpb.NewNullValue()
	case t.Code == sppb.TypeCode_BOOL:
		return structpb.NewBoolValue(v.Bool())
	case t.Code == sppb.TypeCode_JSON:
		return structpb.NewStringValue(v.Raw)
	}
	return structpb.NewStringValue(v.String())
}

func asProto(token string, r changerecord.Record) (m *sppb.ChangeStreamRecord, err error) {
	m, at := &sppb.ChangeStreamRecord{}, timestamppb.New(r.Time())
	switch {
	case r.Change != nil:
		var change *sppb.ChangeStreamRecord_DataChangeRecord
		change, err = changeAsProto(r.Change)
		m.Record = &sppb.ChangeStreamRecord_DataChangeRecord_{DataChangeRecord: change}
	case r.Heartbeat != nil:
		m.Record = &sppb.ChangeStreamRecord_HeartbeatRecord_{HeartbeatRecord: &sppb.ChangeStreamRecord_HeartbeatRecord{Timestamp: at}}
	case r.Start != nil:
		m.Record = &sppb.ChangeStreamRecord_PartitionStartRecord_{PartitionStartRecord: &sppb.ChangeStreamRecord_PartitionStartRecord{StartTimestamp: at, PartitionTokens: r.Start.Tokens}}
	case r.End != nil:
		m.Record = &sppb.ChangeStreamRecord_PartitionEndRecord_{PartitionEndRecord: &sppb.ChangeStreamRecord_PartitionEndRecord{EndTimestamp: at, PartitionToken: token}}
	default:
		move := &sppb.ChangeStreamRecord_PartitionEventRecord{CommitTimestamp: at, PartitionToken: token}
		for _, source := range r.Move.From {
			move.MoveInEvents = append(move.MoveInEvents, &sppb.ChangeStreamRecord_PartitionEventRecord_MoveInEvent{SourcePartitionToken: source})
		}
		for _, destination := range r.Move.To {
			move.MoveOutEvents = append(move.MoveOutEvents, &sppb.ChangeStreamRecord_PartitionEventRecord_MoveOutEvent{DestinationPartitionToken: destination})
		}
		m.Record = &sppb.ChangeStreamRecord_PartitionEventRecord_{PartitionEventRecord: move}
	}
	return m, err
}

func changeAsProto(c *changerecord.Change) (*sppb.ChangeStreamRecord_DataChangeRecord, error) {
	m := &sppb.ChangeStreamRecord_DataChangeRecord{
		CommitTimestamp: timestamppb.New(c.CommitTime), RecordSequence: c.Sequence, ServerTransactionId: c.Transaction, TransactionTag: c.Tag,
		Table: c.Table, NumberOfRecordsInTransaction: int32(c.Records),
		ModType:          sppb.ChangeStreamRecord_DataChangeRecord_ModType(sppb.ChangeStreamRecord_DataChangeRecord_ModType_value[c.ModType]),
		ValueCaptureType: sppb.ChangeStreamRecord_DataChangeRecord_ValueCaptureType(sppb.ChangeStreamRecord_DataChangeRecord_ValueCaptureType_value[c.CaptureType]),
	}
	var types []changerecord.Type
	var errs []error
	for _, column := range c.Columns {
		t, err := changerecord.ParseType(column.Type)
		types, errs = append(types, t), append(errs, err)
		m.ColumnMetadata = append(m.ColumnMetadata, &sppb.ChangeStreamRecord_DataChangeRecord_ColumnMetadata{
			Name: column.Name, Type: typeAsProto(&t), IsPrimaryKey: column.Key, OrdinalPosition: column.Ordinal,
		})
	}
	values := func(object changerecord.JSON) (all []*sppb.ChangeStreamRecord_DataChangeRecord_ModValue) {
		byName := changerecord.Values{}
		errs = append(errs, byName.Read(changerecord.Mod{Keys: object}))
		for i, column := range c.Columns {
			if raw, present := byName[column.Name]; present {
				v, err := types[i].Wire(raw, nil)
				all, errs = append(all, &sppb.ChangeStreamRecord_DataChangeRecord_ModValue{ColumnMetadataIndex: int32(i), Value: v}), append(errs, err)
			}
		}
		return all
	}
	for _, mod := range c.Mods {
		m.Mods = append(m.Mods, &sppb.ChangeStreamRecord_DataChangeRecord_Mod{Keys: values(mod.Keys), NewValues: values(mod.NewValues), OldValues: values(mod.OldValues)})
	}
	return m, errors.Join(errs...)
}

func typeAsProto(t *changerecord.Type) *sppb.Type {
	if t == nil {
		return nil
	}
	return &sppb.Type{Code: sppb.TypeCode(sppb.TypeCode_value[t.Code]), ArrayElementType: typeAsProto(t.Element), ProtoTypeFqn: t.Proto}
}
