package changerecord

import (
	"slices"
	"strconv"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/types/known/structpb"
)

// node is a GoogleSQL value with its type. Fields are found by name, so that
// new ones do no harm, and one that is missing reads as zero.
type node struct {
	t *spannerpb.Type
	v *structpb.Value
}

func (n node) field(name string) node { return n.at(n.place(name)) }

// place returns where a struct has a field, or -1.
func (n node) place(name string) int {
	return slices.IndexFunc(n.t.GetStructType().GetFields(), func(f *spannerpb.StructType_Field) bool { return f.GetName() == name })
}

func (n node) at(place int) node {
	values := n.v.GetListValue().GetValues()
	if place < 0 || place >= len(values) {
		return node{}
	}
	return node{n.t.GetStructType().GetFields()[place].Type, values[place]}
}

func (n node) text(field string) string { return n.field(field).v.GetStringValue() }

func (n node) time(field string) time.Time {
	t, _ := time.Parse(time.RFC3339Nano, n.text(field)) // Record.complete refuses a zero time
	return t
}

// each converts the elements of an array.
func each[T any](array node, convert func(node) T) []T {
	values := array.v.GetListValue().GetValues()
	out := make([]T, len(values))
	for i, v := range values {
		out[i] = convert(node{array.t.GetArrayElementType(), v})
	}
	return out
}

func fromStructs(array node) []Record {
	var records []Record
	for _, v := range array.v.GetListValue().GetValues() {
		n, before := node{array.t.GetArrayElementType(), v}, len(records)
		records = append(records, each(n.field("data_change_record"), changeRecord)...)
		records = append(records, each(n.field("heartbeat_record"), heartbeatRecord)...)
		records = append(records, each(n.field("child_partitions_record"), childrenRecord)...)
		if len(records) == before {
			records = append(records, Record{})
		}
	}
	return records
}

func changeRecord(n node) Record {
	records, _ := strconv.ParseInt(n.text("number_of_records_in_transaction"), 10, 64) // zero is unknown
	return Record{Change: &Change{
		Records:     records,
		CommitTime:  n.time("commit_timestamp"),
		Sequence:    n.text("record_sequence"),
		Transaction: n.text("server_transaction_id"),
		Tag:         n.text("transaction_tag"),
		Table:       n.text("table_name"),
		ModType:     n.text("mod_type"),
		CaptureType: n.text("value_capture_type"),
		Columns: each(n.field("column_types"), func(n node) Column {
			ordinal, _ := strconv.ParseInt(n.text("ordinal_position"), 10, 64) // without it, the record's order stands
			return Column{Name: n.text("name"), Type: JSON(n.text("type")), Key: n.field("is_primary_key").v.GetBoolValue(), Ordinal: ordinal}
		}),
		Mods: mods(n.field("mods")),
	}}
}

// mods looks each field up once, since a record may have thousands.
func mods(array node) []Mod {
	element := node{t: array.t.GetArrayElementType()}
	keys, newValues, oldValues := element.place("keys"), element.place("new_values"), element.place("old_values")
	return each(array, func(n node) Mod {
		return Mod{Keys: JSON(n.at(keys).v.GetStringValue()), NewValues: JSON(n.at(newValues).v.GetStringValue()), OldValues: JSON(n.at(oldValues).v.GetStringValue())}
	})
}

func heartbeatRecord(n node) Record {
	return Record{Heartbeat: &Heartbeat{Time: n.time("timestamp")}}
}

func childrenRecord(n node) Record {
	return Record{Children: &Children{
		Start: n.time("start_timestamp"),
		Partitions: each(n.field("child_partitions"), func(n node) Child {
			return Child{
				Token:   n.text("token"),
				Parents: each(n.field("parent_partition_tokens"), func(n node) string { return n.v.GetStringValue() }),
			}
		}),
	}}
}
