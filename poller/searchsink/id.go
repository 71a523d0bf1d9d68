package searchsink

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
)

// maxIDBytes is the servers' limit.
const maxIDBytes = 512

var escapeID = strings.NewReplacer("%", "%25", ",", "%2C")

// documentID returns a row's key values as text, with commas between. Since a % in a value is
// escaped, the forms that begin with one stand for no other key. IDs are stored, so this can never change.
func documentID(columns []avro.Column, row []*structpb.Value) string {
	parts := make([]string, 0, 4)
	for i, c := range columns {
		if !c.Key {
			continue
		}
		switch v := row[i].GetKind().(type) {
		case *structpb.Value_StringValue:
			parts = append(parts, escapeID.Replace(v.StringValue))
		case *structpb.Value_NullValue:
			parts = append(parts, "%null")
		default:
			parts = append(parts, fmt.Sprint(row[i].AsInterface()))
		}
	}
	id := strings.Join(parts, ",")
	switch {
	case id == "":
		return "%empty"
	case len(id) > maxIDBytes:
		return fmt.Sprintf("%%sha256-%x", sha256.Sum256([]byte(id)))
	}
	return id
}
