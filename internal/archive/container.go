package archive

import (
	"bufio"
	"bytes"
	"compress/flate"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/cache"
)

const (
	// version numbers the stored form: containers, poison and the layout.
	version = 1
	// shapedVersion is that of a container of raw events, or of events with extra attributes.
	shapedVersion = 2

	magic    = "Obj\x01"
	syncSize = 16

	// blockBytes is the most in a block of several records. BigQuery takes 16 MB.
	blockBytes = 1 << 20
	// MaxBlockBytes is the most that a block may inflate to. The largest message
	// grows to less than this in Avro binary, even as an array of zeros.
	MaxBlockBytes  = 64 << 20
	maxHeaderBytes = 2 << 20

	metaSchema  = "avro.schema"
	metaCodec   = "avro.codec"
	metaVersion = "spez.version"
	metaFormat  = "spez.format" // the format that the events were sent in
	metaEvents  = "spez.events" // shows a file that was cut between two blocks
	// metaApproximate is there only in a container of approximate events.
	metaApproximate = "spez.approximate"
)

var (
	errTruncated  = errors.New("the container is truncated")
	errMiscounted = errors.New("a block holds more records than the container says")
)

// Blocks gathers the records of one container. The zero value is empty.
type Blocks struct {
	blocks []block
	events int
}

type block struct {
	data   []byte
	events int
}

// Add copies a record in.
func (b *Blocks) Add(record []byte) {
	if n := len(b.blocks); n == 0 || len(b.blocks[n-1].data)+len(record) > blockBytes {
		b.blocks = append(b.blocks, block{})
	}
	last := &b.blocks[len(b.blocks)-1]
	last.data, last.events = append(last.data, record...), last.events+1
	b.events++
}

var deflaters = sync.Pool{New: func() any {
	w, _ := flate.NewWriter(nil, flate.BestSpeed) // the level is valid
	return w
}}

// container returns an Avro object container file. The same records always give
// the same bytes.
func (b *Blocks) container(kind Kind) []byte {
	file, v := []byte(magic), version
	if kind.Format == event.Raw || kind.Schema.HasExtra() {
		v = shapedVersion
	}
	meta := []string{
		metaSchema, kind.Schema.String(), metaCodec, "deflate",
		metaVersion, strconv.Itoa(v), metaFormat, string(kind.Format), metaEvents, strconv.Itoa(b.events),
	}
	if kind.Approximate {
		meta = append(meta, metaApproximate, "true")
	}
	file = binary.AppendVarint(file, int64(len(meta)/2))
	for _, text := range meta {
		file = append(binary.AppendVarint(file, int64(len(text))), text...)
	}
	file = append(file, 0)

	// Readers that split a file search it for the marker. No row can contain a
	// hash of itself.
	hash := sha256.New()
	for _, blk := range b.blocks {
		hash.Write(blk.data)
	}
	marker := hash.Sum(nil)[:syncSize]
	file = append(file, marker...)

	deflater, _ := deflaters.Get().(*flate.Writer)
	defer deflaters.Put(deflater)
	var packed bytes.Buffer
	for _, blk := range b.blocks {
		packed.Reset()
		deflater.Reset(&packed)
		_, _ = deflater.Write(blk.data) // a Buffer takes everything
		_ = deflater.Close()
		file = binary.AppendVarint(binary.AppendVarint(file, int64(blk.events)), int64(packed.Len()))
		file = append(append(file, packed.Bytes()...), marker...)
	}
	return file
}

// Scanner reads containers, one block in memory at a time. The zero value is
// ready, and keeps its buffers and schemas from one container to the next.
type Scanner struct {
	in       *bufio.Reader
	inflater io.ReadCloser
	block    bytes.Buffer
	schemas  cache.Cache[string, *avro.Archive] // by text
}

// contentName matches the name of an object that is named by a hash.
var contentName = regexp.MustCompile(`(?:^|/)([0-9a-f]{32})\.avro$`)

// Scan calls each with the events of the container that has this name, until that
// fails. An event is in the binary format, and its Data is valid only during the call.
//
// It reads the container twice, and passes on no event of a damaged one. The marker is
// a hash of the records, and the name of a batch is a hash of the whole. Neither tells
// that the records fit their schema and their count, so the first reading parses them too.
func (s *Scanner) Scan(name string, r io.ReadSeeker, each func(Kind, event.Event) error) error {
	whole, records := sha256.New(), sha256.New()
	var malformed error
	h, err := s.blocks(io.TeeReader(r, whole), func(h header, n int) error {
		if malformed == nil {
			malformed = s.records(h, n, func(Kind, event.Event) error { return nil })
		}
		_, err := records.Write(s.block.Bytes())
		return err
	})
	named := contentName.FindStringSubmatch(name)
	switch {
	case err != nil:
		return err
	case !bytes.HasPrefix(records.Sum(nil), h.marker):
		return errors.New("a block is damaged: the records do not have the container's hash")
	case named != nil && h.events > 1 && !strings.HasPrefix(hex.EncodeToString(whole.Sum(nil)), named[1]):
		return errors.New("the container is damaged: it does not have the hash that is its name")
	case malformed != nil:
		return malformed
	}
	if _, err := r.Seek(0, io.SeekStart); err != nil {
		return err
	}
	_, err = s.blocks(r, func(h header, n int) error { return s.records(h, n, each) })
	return err
}

// records calls each with the n events of s.block.
func (s *Scanner) records(h header, n int, each func(Kind, event.Event) error) (err error) {
	data := s.block.Bytes()
	for range n {
		var e event.Event
		if e, data, err = h.kind.Schema.Next(data); err != nil {
			return fmt.Errorf("a record is damaged: %w", err)
		}
		if err := each(h.kind, e); err != nil {
			return err
		}
	}
	if len(data) > 0 {
		return errMiscounted
	}
	return nil
}

// blocks inflates each block into s.block, and calls each with its number of records.
func (s *Scanner) blocks(r io.Reader, each func(h header, events int) error) (header, error) {
	if s.in == nil {
		s.in, s.inflater = bufio.NewReader(nil), flate.NewReader(nil)
	}
	s.in.Reset(r)
	h, err := s.header()
	for left := h.events; err == nil && left > 0; {
		var n int
		if n, err = s.nextBlock(h.marker); err == nil && n > left {
			err = errMiscounted
		} else if left -= n; err == nil {
			err = each(h, n)
		}
	}
	if _, end := s.in.ReadByte(); err == nil && !errors.Is(end, io.EOF) {
		err = errors.New("the container goes on after its last record")
	}
	return h, err
}

type header struct {
	kind   Kind
	events int
	marker []byte
}

func (s *Scanner) header() (h header, err error) {
	if start, _ := s.in.Peek(len(magic)); string(start) != magic {
		return h, errors.New("not an Avro container")
	}
	_, _ = s.in.Discard(len(magic))
	meta, err := s.metadata()
	if err != nil {
		return h, err
	}
	v, _ := strconv.Atoi(meta[metaVersion])
	if v > shapedVersion {
		return h, fmt.Errorf("a newer Spez wrote it, in version %d, and this release reads up to %d: upgrade this reader", v, shapedVersion)
	}
	h.events, _ = strconv.Atoi(meta[metaEvents])
	h.kind.Approximate = meta[metaApproximate] == "true"
	h.kind.Format, err = event.ParseFormat(meta[metaFormat])
	if err != nil || v < 1 || h.events < 1 || meta[metaCodec] != "deflate" {
		return h, errors.New("an Avro container that Spez did not write")
	}
	text := meta[metaSchema]
	if h.kind.Schema = s.schemas.Get(text); h.kind.Schema == nil {
		if h.kind.Schema, err = avro.ParseArchive(text); err != nil {
			return h, err
		}
		s.schemas.Put(text, h.kind.Schema, len(text))
	}
	h.marker, err = s.bytes(syncSize)
	return h, err
}

// metadata reads the header's map as Spez writes it, in blocks without sizes.
func (s *Scanner) metadata() (map[string]string, error) {
	meta, room := map[string]string{}, maxHeaderBytes
	for {
		pairs, err := s.length(room, "header")
		if pairs == 0 || err != nil {
			return meta, err
		}
		for range pairs {
			var pair [2][]byte
			for i := range pair {
				n, err := s.length(room, "header")
				if err != nil {
					return nil, err
				}
				if pair[i], err = s.bytes(n); err != nil {
					return nil, err
				}
				room -= n + 1
			}
			meta[string(pair[0])] = string(pair[1])
		}
	}
}

// nextBlock inflates a block into s.block, and returns its number of records.
func (s *Scanner) nextBlock(marker []byte) (events int, err error) {
	if events, err = s.length(MaxBlockBytes, "block"); err != nil {
		return 0, err
	}
	size, err := s.length(2*MaxBlockBytes, "block")
	if err != nil {
		return 0, err
	}
	packed := &io.LimitedReader{R: s.in, N: int64(size)}
	_ = s.inflater.(flate.Resetter).Reset(packed, nil)
	s.block.Reset()
	_, err = s.block.ReadFrom(io.LimitReader(s.inflater, MaxBlockBytes+1))
	switch {
	case s.block.Len() > MaxBlockBytes:
		return 0, fmt.Errorf("a block inflates past the limit of %d MiB", MaxBlockBytes>>20)
	case errors.Is(err, io.ErrUnexpectedEOF):
		return 0, errTruncated
	case err != nil:
		return 0, fmt.Errorf("a block is damaged: %w", err)
	}
	end, err := s.bytes(syncSize)
	if err == nil && !bytes.Equal(end, marker) {
		err = errors.New("a block is damaged: it does not end with the container's marker")
	}
	return events, err
}

func (s *Scanner) length(limit int, of string) (int, error) {
	n, err := binary.ReadVarint(s.in)
	switch {
	case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
		return 0, errTruncated
	case err != nil || n < 0 || n > int64(limit):
		return 0, fmt.Errorf("a %s is damaged, or past the limit of its size", of)
	}
	return int(n), nil
}

func (s *Scanner) bytes(n int) ([]byte, error) {
	data := make([]byte, n)
	if _, err := io.ReadFull(s.in, data); err != nil {
		return nil, errTruncated
	}
	return data, nil
}
