package tableplan

import "strings"

const (
	// manyRows is the number of counted rows after which the counts get a new map.
	manyRows = 1000
	// nameBlock is how many bytes are allocated at a time for the names of rows.
	nameBlock = 4 << 10
)

// Places counts the changes that transactions have made to each row. The zero value has none.
type Places struct {
	counts map[string]int
	// names holds the map's keys, which would otherwise take an allocation each.
	names strings.Builder
}

// Reset forgets all changes.
func (p *Places) Reset() {
	if len(p.counts) > manyRows {
		p.counts = nil // a map never shrinks
	}
	clear(p.counts)
}

// count notes a change to a row, and returns how many the transaction made before.
func (p *Places) count(transaction, table string, key []byte) int {
	if p.counts == nil {
		p.counts = map[string]int{}
	}
	if size := len(transaction) + len(table) + len(key) + 2; p.names.Cap()-p.names.Len() < size {
		p.names.Reset()
		p.names.Grow(max(size, nameBlock))
	}
	start := p.names.Len()
	p.names.WriteString(transaction)
	p.names.WriteByte(0)
	p.names.WriteString(table)
	p.names.WriteByte(0)
	p.names.Write(key)
	name, rows := p.names.String()[start:], len(p.counts)
	if p.counts[name]++; len(p.counts) > rows {
		return 0 // the usual case needs no second look
	}
	return p.counts[name] - 1
}
