package archiver

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"log/slog"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"cloud.google.com/go/storage"
	"golang.org/x/sync/errgroup"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/archive"
	"github.com/spez/spez/internal/rowdecode"
)

const (
	// Small objects, such as the function writes, are fetched this many at a time.
	fetchGroup = 32
	smallBytes = 256 << 10
)

// ReaderConfig configures a [Reader]. Zero means the default.
type ReaderConfig struct {
	// Storage and Bucket are required, and are as in [Config].
	Storage *storage.Client
	Bucket  string
	// Tables are the tables to read. The default is all.
	Tables []string
	// From and To choose the events with From <= CommitTime < To. Zero is no bound.
	From, To time.Time
	// MaxBufferBytes is how much of a day is sorted in memory. The rest goes
	// through a temporary file, as does an object of over half this size. The default is 64 MiB.
	MaxBufferBytes int
	// TempDir is where that file goes. The default is [os.TempDir].
	TempDir string
	// Logger defaults to [slog.Default].
	Logger *slog.Logger
}

// Event is an archived event, in the format that it was first sent in. The
// archive does not keep TransactionID, TransactionTag, Record and Row.
type Event struct {
	event.Event
	// Schema decodes the event's data.
	Schema *avro.Schema
}

// Decode stores the row in dst, a pointer to a struct or to a map[string]any, by
// the rules of the consumer package's Event.Decode.
func (e *Event) Decode(dst any) error {
	if err := rowdecode.Decode(e.Schema, &e.Event, dst); err != nil {
		return fmt.Errorf("decode a row of %s: %w", e.Table, err)
	}
	return nil
}

// DecodeBefore is [Event.Decode] for the row before the change, and reports whether the event has one.
func (e *Event) DecodeBefore(dst any) (bool, error) {
	ok, err := rowdecode.DecodeBefore(e.Schema, &e.Event, dst)
	if err != nil {
		return false, fmt.Errorf("decode the row of %s before a change: %w", e.Table, err)
	}
	return ok, nil
}

// ObjectError reports something in the archive that is foreign or damaged.
type ObjectError struct {
	// URL is the gs:// address of the object or folder.
	URL string
	// Err says what is wrong with it.
	Err error
}

// Error implements the error interface.
func (e *ObjectError) Error() string { return fmt.Sprintf("%q: %v", e.URL, e.Err) }

// Unwrap returns e.Err.
func (e *ObjectError) Unwrap() error { return e.Err }

// ReadProgress is how far a Reader has got.
type ReadProgress struct {
	// Day is the day being read, which is number Done+1 of Days.
	Day        time.Time
	Done, Days int
	// Objects counts those read, and Events those given out.
	Objects, Events int64
}

// Reader reads an archive. Use it for one pass at a time.
type Reader struct {
	cfg      ReaderConfig
	location archive.Location
	bucket   *storage.BucketHandle

	mu       sync.Mutex
	progress ReadProgress
}

// NewReader returns a Reader. It makes no calls.
func NewReader(cfg ReaderConfig) (*Reader, error) {
	cfg.MaxBufferBytes, cfg.Logger = cmp.Or(cfg.MaxBufferBytes, defaultBufferBytes), cmp.Or(cfg.Logger, slog.Default())
	location, err := archive.ParseLocation(cfg.Bucket)
	switch {
	case cfg.Storage == nil:
		return nil, errors.New("archiver: ReaderConfig.Storage is required")
	case err != nil:
		return nil, fmt.Errorf("archiver: ReaderConfig.Bucket: %w", err)
	case !cfg.To.IsZero() && !cfg.To.After(cfg.From):
		return nil, errors.New("archiver: ReaderConfig.To must be after ReaderConfig.From")
	case cfg.MaxBufferBytes < minBufferBytes:
		return nil, fmt.Errorf("archiver: ReaderConfig.MaxBufferBytes must be at least %d KiB", minBufferBytes>>10)
	}
	return &Reader{cfg: cfg, location: location, bucket: cfg.Storage.Bucket(location.Bucket).Retryer(storage.WithMaxAttempts(8))}, nil
}

// Progress may be called while a pass is under way. It does no I/O.
func (r *Reader) Progress() ReadProgress {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.progress
}

func (r *Reader) update(change func(*ReadProgress)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.progress)
}

// errStopped unwinds a pass whose consumer has left the loop.
var errStopped = errors.New("the consumer stopped")

// Events yields the chosen events once each, in commit order across all tables.
// It reads a whole day before it yields that day's first event. The caller may
// keep the events.
//
// After an [*ObjectError] the sequence goes on, without the events of that
// object. Any other error ends it.
func (r *Reader) Events(ctx context.Context) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		p := &pass{Reader: r, yield: yield}
		if err := p.run(ctx); err != nil && !errors.Is(err, errStopped) {
			yield(Event{}, err)
		}
	}
}

// pass is one reading of the archive, on the consumer's goroutine.
type pass struct {
	*Reader
	yield   func(Event, error) bool
	scanner archive.Scanner
}

// report yields an error that the pass can go on from.
func (p *pass) report(name string, err error) error {
	if !p.yield(Event{}, &ObjectError{URL: p.location.URL(name), Err: err}) {
		return errStopped
	}
	return nil
}

func (p *pass) run(ctx context.Context) error {
	folders, err := p.dayFolders(ctx)
	if err != nil {
		return err
	}
	p.update(func(rp *ReadProgress) { *rp = ReadProgress{Days: len(folders)} })
	for _, day := range slices.SortedFunc(maps.Keys(folders), time.Time.Compare) {
		p.update(func(rp *ReadProgress) { rp.Day = day })
		if err := p.readDay(ctx, folders[day]); err != nil {
			return err
		}
		p.update(func(rp *ReadProgress) { rp.Done++ })
	}
	return nil
}

// readDay can drop every repeat, since an event's ID fixes its day.
func (p *pass) readDay(ctx context.Context, folders []folder) error {
	s := &sorter{limit: p.cfg.MaxBufferBytes, dir: p.cfg.TempDir}
	defer s.close()
	for _, f := range folders {
		err := p.list(ctx, f.name, "", func(page []*storage.ObjectAttrs) error {
			for group := range slices.Chunk(page, fetchGroup) {
				if err := p.readGroup(ctx, f, group, s); err != nil {
					return err
				}
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return s.drain(func(kind archive.Kind, e event.Event) (err error) {
		schema := kind.Schema.Schema()
		if kind.Format != event.Binary {
			if e.Data, err = schema.Convert(nil, kind.Format, event.Binary, e.Data); err != nil {
				return fmt.Errorf("event %s: %w", e.ID, err)
			}
		}
		e.Table, e.SchemaName, e.Format, e.Approximate = schema.Table(), schema.Name(), kind.Format, kind.Approximate
		p.update(func(rp *ReadProgress) { rp.Events++ })
		if !p.yield(Event{Event: e, Schema: schema}, nil) {
			return errStopped
		}
		return ctx.Err()
	})
}

func (p *pass) readGroup(ctx context.Context, f folder, group []*storage.ObjectAttrs, s *sorter) error {
	fetched := make([]*bytes.Buffer, len(group))
	var g errgroup.Group
	for i, attrs := range group {
		if attrs.Size <= smallBytes {
			g.Go(func() error {
				// An object that fails here is read again below, which reports why.
				if data := new(bytes.Buffer); p.download(ctx, attrs, data) == nil {
					fetched[i] = data
				}
				return nil
			})
		}
	}
	_ = g.Wait()
	for i, attrs := range group {
		damage, err := p.readObject(ctx, f, attrs, fetched[i], s)
		if errors.Is(err, storage.ErrObjectNotExist) {
			damage, err = errors.New("it was deleted during the reading"), nil
		}
		if err == nil && damage != nil {
			err = p.report(attrs.Name, damage)
		}
		if err != nil {
			return err
		}
		p.update(func(rp *ReadProgress) { rp.Objects++ })
	}
	return nil
}

// readObject gives a container's chosen events to s, and tells a fault of the object from
// one of ours. The scanner reads twice, so an object that is not yet fetched is kept meanwhile.
func (p *pass) readObject(ctx context.Context, f folder, attrs *storage.ObjectAttrs, fetched *bytes.Buffer, s *sorter) (damage, err error) {
	var content io.ReadSeeker
	if fetched == nil && attrs.Size > int64(p.cfg.MaxBufferBytes/2) {
		file, err := createTemp(p.cfg.TempDir)
		if err != nil {
			return nil, err
		}
		defer closeTemp(file)
		if err := p.download(ctx, attrs, file); err != nil {
			return nil, err
		}
		content = io.NewSectionReader(file, 0, math.MaxInt64)
	} else {
		if fetched == nil {
			fetched = bytes.NewBuffer(make([]byte, 0, attrs.Size+bytes.MinRead))
			if err := p.download(ctx, attrs, fetched); err != nil {
				return nil, err
			}
		}
		content = bytes.NewReader(fetched.Bytes())
	}
	damage = p.scanner.Scan(attrs.Name, content, func(kind archive.Kind, e event.Event) error {
		if e.Table != f.table || !archive.Day(e.CommitTime).Equal(f.day) {
			return errors.New("it holds events of another table or day than its folder's")
		}
		if !e.CommitTime.Before(p.cfg.From) && (p.cfg.To.IsZero() || e.CommitTime.Before(p.cfg.To)) {
			err = s.add(kind, e)
		}
		return err
	})
	return damage, err
}

// download copies an object to w, and has the client check its checksum.
func (p *pass) download(ctx context.Context, attrs *storage.ObjectAttrs, w io.Writer) error {
	// A minute, and time for the data at 64 KiB a second.
	ctx, cancel := context.WithTimeout(ctx, callTimeout+time.Duration(attrs.Size>>16)*time.Second)
	defer cancel()
	body, err := p.bucket.Object(attrs.Name).ReadCompressed(true).NewReader(ctx)
	if errors.Is(err, storage.ErrObjectNotExist) {
		return err
	} else if err != nil {
		return p.location.Explain("read from", readerRole, err)
	}
	defer body.Close()
	if _, err := io.Copy(w, body); err != nil {
		return fmt.Errorf("download %q: %w", p.location.URL(attrs.Name), err)
	}
	return nil
}
