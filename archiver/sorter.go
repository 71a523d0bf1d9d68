package archiver

import (
	"bufio"
	"bytes"
	"container/heap"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/archive"
)

const (
	timeBytes = 12
	// entryOverhead is what an entry costs besides its bytes.
	entryOverhead = 48
)

// sorter puts events in order of commit time, then ID, and drops repeats. What
// does not fit in memory goes to one temporary file as sorted runs, which are
// merged in a single pass.
type sorter struct {
	limit int
	dir   string

	kinds   []archive.Kind
	kindIDs map[kindKey]int
	entries []entry
	held    int

	file *os.File
	ends []int64 // of the runs in file
}

type kindKey struct {
	schema      string
	format      event.Format
	approximate bool
}

// entry is an event as a key, which sorts as bytes, followed by the rest.
type entry struct {
	data   []byte
	keyLen int
}

func (e entry) key() []byte { return e.data[:e.keyLen] }

func (s *sorter) add(kind archive.Kind, e event.Event) error {
	key := kindKey{e.SchemaName, kind.Format, kind.Approximate}
	id, known := s.kindIDs[key]
	if !known {
		if s.kindIDs == nil {
			s.kindIDs = map[kindKey]int{}
		}
		id, s.kindIDs[key], s.kinds = len(s.kinds), len(s.kinds), append(s.kinds, kind)
	}
	var extra []byte
	if len(e.Extra) > 0 {
		extra, _ = json.Marshal(e.Extra) // strings always encode
	}
	data := make([]byte, 0, timeBytes+len(e.ID)+12+len(e.Op)+len(extra)+len(e.Data))
	data = binary.BigEndian.AppendUint64(data, uint64(e.CommitTime.Unix())^1<<63)
	data = append(binary.BigEndian.AppendUint32(data, uint32(e.CommitTime.Nanosecond())), e.ID...)
	keyLen := len(data)
	data = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(data, uint32(id)), uint32(len(e.Op)))
	data = append(append(binary.BigEndian.AppendUint32(data, uint32(len(extra))), e.Op...), extra...)
	s.entries = append(s.entries, entry{append(data, e.Data...), keyLen})
	if s.held += cap(data) + entryOverhead; s.held < s.limit {
		return nil
	}
	return s.spill()
}

func (s *sorter) decode(e entry) (archive.Kind, event.Event) {
	key, rest := e.key(), e.data[e.keyLen:]
	kind, opEnd := s.kinds[binary.BigEndian.Uint32(rest)], 12+binary.BigEndian.Uint32(rest[4:])
	var extra []event.Attribute
	extraEnd := opEnd + binary.BigEndian.Uint32(rest[8:])
	if extraEnd > opEnd {
		_ = json.Unmarshal(rest[opEnd:extraEnd], &extra) // add wrote it
	}
	return kind, event.Event{
		CommitTime: time.Unix(int64(binary.BigEndian.Uint64(key)^1<<63), int64(binary.BigEndian.Uint32(key[8:]))).UTC(),
		ID:         string(key[timeBytes:]), Op: event.Op(rest[12:opEnd]), Extra: extra, Data: rest[extraEnd:],
	}
}

// sorted takes the entries in memory, in order and without repeats.
func (s *sorter) sorted() []entry {
	entries := s.entries
	s.entries, s.held = nil, 0
	slices.SortFunc(entries, func(a, b entry) int { return bytes.Compare(a.key(), b.key()) })
	return slices.CompactFunc(entries, func(a, b entry) bool { return bytes.Equal(a.key(), b.key()) })
}

func spillError(err error) error {
	return fmt.Errorf("sort a large day in a temporary file (TMPDIR says where): %w", err)
}

func (s *sorter) spill() (err error) {
	if s.file == nil {
		if s.file, err = createTemp(s.dir); err != nil {
			return err
		}
	}
	w := bufio.NewWriterSize(s.file, 256<<10)
	for _, e := range s.sorted() {
		head := binary.AppendUvarint(binary.AppendUvarint(w.AvailableBuffer(), uint64(e.keyLen)), uint64(len(e.data)))
		_, _ = w.Write(head) // Flush returns the first error
		_, _ = w.Write(e.data)
	}
	if err := w.Flush(); err != nil {
		return spillError(err)
	}
	end, err := s.file.Seek(0, io.SeekCurrent)
	s.ends = append(s.ends, end)
	return err
}

func (s *sorter) close() {
	if s.file != nil {
		closeTemp(s.file)
	}
}

// drain calls each with the events in order. Only their ID, Op, CommitTime and
// binary Data are set.
func (s *sorter) drain(each func(archive.Kind, event.Event) error) error {
	if s.file == nil {
		for _, e := range s.sorted() {
			if err := each(s.decode(e)); err != nil {
				return err
			}
		}
		return nil
	}
	if err := s.spill(); err != nil {
		return err
	}
	runs, err := s.openRuns()
	if err != nil {
		return spillError(err)
	}
	for last := []byte(nil); len(runs) > 0; {
		e, err := runs.pop()
		if err != nil {
			return spillError(err)
		}
		if !bytes.Equal(e.key(), last) {
			last = append(last[:0], e.key()...)
			if err := each(s.decode(e)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *sorter) openRuns() (runs runHeap, err error) {
	start := int64(0)
	for _, end := range s.ends {
		r := &run{in: bufio.NewReaderSize(io.NewSectionReader(s.file, start, end-start), min(max(s.limit/len(s.ends), 512), 256<<10))}
		if end > start {
			if err := r.advance(); err != nil {
				return nil, err
			}
			runs = append(runs, r)
		}
		start = end
	}
	heap.Init(&runs)
	return runs, nil
}

// run holds only the key of its next entry, so that large rows in many runs do
// not add up.
type run struct {
	in   *bufio.Reader
	key  []byte
	size uint64
}

// advance reads the next key, or returns io.EOF.
func (r *run) advance() error {
	keyLen, err := binary.ReadUvarint(r.in)
	if err != nil {
		return err
	}
	if r.size, err = binary.ReadUvarint(r.in); err == nil {
		r.key = slices.Grow(r.key[:0], int(keyLen))[:keyLen]
		_, err = io.ReadFull(r.in, r.key)
	}
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

type runHeap []*run

func (h *runHeap) pop() (entry, error) {
	r := (*h)[0]
	e := entry{data: make([]byte, r.size), keyLen: len(r.key)}
	if _, err := io.ReadFull(r.in, e.data[copy(e.data, r.key):]); err != nil {
		return e, err
	}
	err := r.advance()
	if errors.Is(err, io.EOF) {
		heap.Pop(h)
		return e, nil
	}
	heap.Fix(h, 0)
	return e, err
}

func (h *runHeap) Len() int           { return len(*h) }
func (h *runHeap) Less(i, j int) bool { return bytes.Compare((*h)[i].key, (*h)[j].key) < 0 }
func (h *runHeap) Swap(i, j int)      { (*h)[i], (*h)[j] = (*h)[j], (*h)[i] }
func (h *runHeap) Push(r any)         { *h = append(*h, r.(*run)) }

func (h *runHeap) Pop() any {
	*h = (*h)[:len(*h)-1]
	return nil // pop has the run already
}

func createTemp(dir string) (*os.File, error) {
	file, err := os.CreateTemp(dir, "spez-")
	if err != nil {
		return nil, spillError(err)
	}
	// Without a name, the rows cannot outlast even a kill -9. Windows refuses; closeTemp tries again.
	_ = os.Remove(file.Name())
	return file, nil
}

func closeTemp(file *os.File) {
	_ = file.Close()
	_ = os.Remove(file.Name())
}
