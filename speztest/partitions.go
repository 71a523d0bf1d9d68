package speztest

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/spez/spez/internal/changerecord"
)

// Lineage describes partitions that split, merge and pass keys on, as the emulator's do not.
// Each row belongs to one at a time. A stream made with partition_mode = 'MUTABLE_KEY_RANGE',
// which the emulator lacks, always has them. The relay keeps such a stream's records in memory.
type Lineage struct {
	// Seed makes the same writes give the same partitions.
	Seed uint64
	// Partitions is how many there are at first, and roughly from then on. The default is 4, and the most 1,024.
	Partitions int
	// Every is the number of commits between two changes to the partitions. The default is 10.
	Every int
	// LateEnds has the first query that reaches the end of a partition with mutable key ranges
	// run to its own end with no further record, as Spanner's can.
	LateEnds bool
}

// keySlots is the number of equal parts of the key space.
const keySlots = 4096

// partition is one partition's whole life.
type partition struct {
	token      string
	start, end time.Time // end is zero while it lives
	slots      []uint32
	records    []changerecord.Record
	endReached bool // by some query
}

// family deals a stream's changes out to partitions. It does no I/O.
type family struct {
	Lineage
	mutable bool
	random  *rand.Rand
	byToken map[string]*partition
	live    []*partition
	owners  [keySlots]*partition
	commits int
	// sealed is the time up to which every record is known. Readers may have been told so.
	sealed time.Time
}

func newFamily(l Lineage, mutable bool, created time.Time) *family {
	l.Partitions, l.Every = min(cmp.Or(l.Partitions, 4), 1024), cmp.Or(l.Every, 10)
	f := &family{Lineage: l, mutable: mutable, random: rand.New(rand.NewPCG(l.Seed, 0)), byToken: map[string]*partition{}, sealed: created}
	for range l.Partitions {
		f.begin(created)
	}
	for slot := range uint32(keySlots) {
		p := f.live[int(slot)%l.Partitions]
		p.slots, f.owners[slot] = append(p.slots, slot), p
	}
	return f
}

func (f *family) begin(at time.Time) *partition {
	p := &partition{token: fmt.Sprintf("partition-%08x-%d", f.random.Uint32(), len(f.byToken)), start: at}
	f.byToken[p.token], f.live = p, append(f.live, p)
	return p
}

func (f *family) finish(p *partition, at time.Time, last changerecord.Record) {
	p.end, p.records = at, append(p.records, last)
	f.live = slices.DeleteFunc(f.live, func(other *partition) bool { return other == p })
}

// give passes the first n slots of one partition to another.
func (f *family) give(from, to *partition, n int, at time.Time) {
	for _, slot := range from.slots[:n] {
		to.slots, f.owners[slot] = append(to.slots, slot), to
	}
	if from.slots = from.slots[n:]; f.mutable {
		from.records = append(from.records, changerecord.Record{Move: &changerecord.Move{Time: at, To: []string{to.token}}})
		to.records = append(to.records, changerecord.Record{Move: &changerecord.Move{Time: at, From: []string{from.token}}})
	}
}

// commit adds the records of one commit, and now and then changes the partitions: just
// before it, or at its very time.
func (f *family) commit(changes []*changerecord.Change) {
	at, when := changes[0].CommitTime, -1
	if f.commits++; f.commits%f.Every == 0 {
		when = f.random.IntN(3)
	}
	if before := at.Add(-time.Microsecond); when == 0 && before.After(f.sealed) {
		f.reshape(before)
	} else if when == 0 || when == 1 || when == 2 && !f.mutable {
		f.reshape(at)
	}
	f.deal(changes)
	if f.sealed = at; when == 2 && f.mutable {
		f.reshape(at)
	}
}

// deal gives each partition its rows, and counts the transaction's records anew.
func (f *family) deal(changes []*changerecord.Change) {
	var dealt []*changerecord.Change
	sequences := map[*partition]int{}
	for _, whole := range changes {
		parts := map[*partition]*changerecord.Change{}
		for _, mod := range whole.Mods {
			p := f.owners[crc32.ChecksumIEEE([]byte(mod.Keys))%keySlots]
			if parts[p] == nil {
				part := *whole
				if part.Mods, part.Sequence = nil, fmt.Sprintf("%08d", len(dealt)); f.mutable {
					part.Sequence = fmt.Sprintf("%016x-%08x", crc32.ChecksumIEEE([]byte(part.Transaction)), sequences[p])
				}
				sequences[p] += 7 // sequences have gaps
				parts[p], dealt, p.records = &part, append(dealt, &part), append(p.records, changerecord.Record{Change: &part})
			}
			parts[p].Mods = append(parts[p].Mods, mod)
		}
	}
	for _, c := range dealt {
		c.Records = int64(len(dealt))
	}
}

// reshape splits a partition, merges two, or passes keys on.
func (f *family) reshape(at time.Time) {
	a, b := f.live[f.random.IntN(len(f.live))], f.live[f.random.IntN(len(f.live))]
	grow := f.random.IntN(2*f.Partitions) >= len(f.live)
	switch split, move := a == b || grow, a != b && f.random.IntN(3) == 0; {
	case !f.mutable && move:
		f.succeed(at, 1, a)
	case !f.mutable && split:
		f.succeed(at, 2, a)
	case !f.mutable:
		f.succeed(at, 1, a, b)
	case move:
		if f.give(a, b, len(a.slots)/2, at); f.random.IntN(2) == 0 {
			f.give(b, a, len(b.slots)/4, at)
		}
	case split:
		child := f.begin(at)
		announcers := slices.Compact([]*partition{a, b})
		for _, announcer := range announcers[f.random.IntN(len(announcers)):] {
			announcer.records = append(announcer.records, changerecord.Record{Start: &changerecord.Start{Time: at, Tokens: []string{child.token}}})
		}
		f.give(a, child, len(a.slots)/2, at)
	default:
		f.give(a, b, len(a.slots), at)
		f.finish(a, at, changerecord.Record{End: &changerecord.End{Time: at}})
	}
}

// succeed replaces the parents with n children, as a stream with fixed key ranges does.
func (f *family) succeed(at time.Time, n int, parents ...*partition) {
	named := &changerecord.Children{Start: at}
	for left := n; left > 0; left-- {
		p := f.begin(at)
		child := changerecord.Child{Token: p.token}
		for _, parent := range parents {
			child.Parents = append(child.Parents, parent.token)
			f.give(parent, p, len(parent.slots)/left, at)
		}
		named.Partitions = append(named.Partitions, child)
	}
	for _, parent := range parents {
		f.finish(parent, at, changerecord.Record{Children: named})
	}
}

// listing returns the answer to a query with no token.
func (f *family) listing(at time.Time) (records []changerecord.Record) {
	for _, token := range slices.Sorted(maps.Keys(f.byToken)) {
		switch p := f.byToken[token]; {
		case p.start.After(at) || !p.end.IsZero() && !p.end.After(at):
		case f.mutable:
			records = append(records, changerecord.Record{Start: &changerecord.Start{Time: at, Tokens: []string{token}}})
		default:
			records = append(records, changerecord.Record{Children: &changerecord.Children{Start: at, Partitions: []changerecord.Child{{Token: token}}}})
		}
	}
	return records
}
