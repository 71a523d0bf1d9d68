package speztest

import (
	"strconv"

	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/proto"
)

const rowsPerMessage = 128

// Rows returns how many rows Spanner has sent in answer to reads and queries.
func (e *Env) Rows() int { return int(e.rows.Load()) }

// rowCursor follows a stream of results, which may break anywhere in a row or
// even in a value.
type rowCursor struct {
	columns int
	values  int // whole values so far
}

// advance moves past m and returns how many rows it completed.
func (c *rowCursor) advance(m *sppb.PartialResultSet) int {
	if m.Metadata != nil {
		c.columns = len(m.Metadata.GetRowType().GetFields())
	}
	if c.columns == 0 {
		return 0
	}
	before := c.values
	c.values += len(m.Values)
	if m.ChunkedValue {
		c.values--
	}
	return c.values/c.columns - before/c.columns
}

// rowCounter returns a function that counts the rows in one call's replies.
func (e *Env) rowCounter() func(proto.Message) {
	var cursor rowCursor
	return func(reply proto.Message) {
		switch m := reply.(type) {
		case *sppb.ResultSet:
			e.rows.Add(int64(len(m.Rows)))
		case *sppb.PartialResultSet:
			e.rows.Add(int64(cursor.advance(m)))
		}
	}
}

// splitRows cuts a stream of results at the ends of rows, and gives each such
// piece a resume token of its own. The client holds rows back until it sees a
// new token, and the emulator sends none, or the same one again and again.
func splitRows(send func(proto.Message) error) func(proto.Message) error {
	var cursor rowCursor
	return func(reply proto.Message) error {
		m, ok := reply.(*sppb.PartialResultSet)
		if !ok {
			return send(reply)
		}
		m.ResumeToken = nil
		sent := cursor.values
		for rows := cursor.advance(m); rows > 0; rows -= rowsPerMessage {
			n := min(rows, rowsPerMessage)*cursor.columns - sent%cursor.columns
			sent += n
			token := strconv.AppendInt(nil, int64(sent), 10)
			if n == len(m.Values) {
				m.ResumeToken = token
				break
			}
			if err := send(&sppb.PartialResultSet{Metadata: m.Metadata, Values: m.Values[:n], ResumeToken: token}); err != nil {
				return err
			}
			m.Metadata, m.Values = nil, m.Values[n:]
		}
		return send(m)
	}
}
