package archiver

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/archive"
	"github.com/spez/spez/internal/outage"
)

// minCharge is the least that a message counts for: about what the client
// libraries keep for it until it is acknowledged.
const minCharge = 1 << 10

type message struct {
	id     string
	attrs  map[string]string
	data   []byte
	size   int
	stored func() // acknowledges it; call only once it is durable
}

// roller gathers one source's messages into objects, and stores them.
//
// All open objects roll together, when they hold half the source's share of
// memory or the oldest message has waited long enough. So the number of open
// tables and days does not matter, and no small object holds back the
// acknowledgements behind it. The source bounds what is open plus uploading.
type roller struct {
	*Writer
	source string
	work   context.Context // ends at the end of the grace period
	fail   func(error)     // stops the Writer

	encoder      *archive.Encoder
	schemaOutage *outage.Tracker
	pending      sync.WaitGroup // rolls that are being stored
	closed       chan struct{}  // closed when nothing more will be stored

	mu      sync.Mutex
	open    map[objectKey]*object // nil once closing
	charged int
	timer   *time.Timer
}

// objectKey says which messages can share an object. The zero key is poison.
type objectKey struct {
	schema      string
	format      event.Format
	day         int64
	approximate bool
	extra       bool
}

type object struct {
	kind   archive.Kind
	newest time.Time // of the commit times, which are all on one day
	blocks archive.Blocks
	poison []byte // lines, in place of blocks
	reason error  // of the first line
	stored []func()
	links  []trace.Link
}

func (r *roller) start(encoder *archive.Encoder) {
	r.encoder, r.schemaOutage = encoder, outage.New(r.cfg.Logger, "fetch schema")
	r.open, r.closed = map[objectKey]*object{}, make(chan struct{})
}

var scratch = sync.Pool{New: func() any { return new([1 << 10]byte) }}

// add takes a message in. It returns false, and will never call m.stored, if
// the Writer is stopping.
func (r *roller) add(ctx context.Context, m message) bool {
	buf, _ := scratch.Get().(*[1 << 10]byte)
	defer scratch.Put(buf)
	record, err := r.encode(ctx, buf[:0], m)
	var key objectKey
	var line []byte
	if err == nil {
		key = objectKey{record.Schema.Schema().Name(), record.Format, archive.Day(record.CommitTime).Unix(), record.Approximate, record.Schema.HasExtra()}
	} else if _, poison := errors.AsType[*archive.PoisonError](err); poison {
		line = archive.Poison{Source: r.source, MessageID: m.id, Reason: err.Error(), Attributes: m.attrs, Data: m.data}.Line()
	} else {
		return false
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.open == nil {
		return false
	}
	if len(r.open) == 0 {
		r.timer = time.AfterFunc(r.cfg.RollInterval, r.rollNow)
	}
	o := r.open[key]
	if o == nil {
		o = &object{kind: record.Kind, newest: record.CommitTime, reason: err}
		r.open[key] = o
	}
	if line != nil {
		o.poison = append(o.poison, line...)
	} else if o.blocks.Add(record.Data); record.CommitTime.After(o.newest) {
		o.newest = record.CommitTime
	}
	o.stored, o.links = append(o.stored, m.stored), addLink(o.links, m.attrs)
	if r.charged += max(m.size, len(record.Data), len(line), minCharge); r.charged >= r.share/2 {
		r.roll()
	}
	return true
}

// encode waits out an outage of the schema store.
func (r *roller) encode(ctx context.Context, buf []byte, m message) (archive.Record, error) {
	for failed := false; ; failed = true {
		record, err := r.encoder.Encode(ctx, buf, m.attrs, m.data)
		if _, poison := errors.AsType[*archive.PoisonError](err); poison || err == nil {
			if failed {
				r.schemaOutage.Succeeded(ctx)
			}
			return record, err
		}
		if errors.Is(err, event.ErrNewerVersion) {
			r.fail(fmt.Errorf("message %s of %s: %w", m.id, r.source, err))
			return record, err
		}
		r.tel.failed(ctx, "", err)
		if r.schemaOutage.Wait(ctx, err) != nil {
			return record, err
		}
	}
}

func (r *roller) rollNow() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.roll()
}

// roll hands the open objects to uploads. The caller holds the mutex.
func (r *roller) roll() {
	if len(r.open) == 0 {
		return
	}
	r.timer.Stop()
	objects := r.open
	r.open, r.charged = map[objectKey]*object{}, 0
	r.pending.Go(func() {
		for key, o := range objects {
			delete(objects, key) // so that its memory goes with its upload
			select {
			case r.uploads <- struct{}{}:
			case <-r.work.Done():
				return
			}
			r.pending.Go(func() {
				defer func() { <-r.uploads }()
				r.store(r.work, o)
			})
		}
	})
}

// close stores what is open, and waits for all uploads.
func (r *roller) close() {
	r.mu.Lock()
	r.roll()
	r.open = nil
	r.mu.Unlock()
	r.pending.Wait()
	if r.work.Err() != nil {
		r.cfg.Logger.Warn("the grace period ended before all was stored; the rest will be delivered again", "source", r.source)
	}
	close(r.closed)
}

// store uploads an object, for as long as it takes, and then acknowledges its
// messages. Every attempt sends the same bytes under the same name, so one whose
// reply was lost leaves no second object.
func (r *roller) store(ctx context.Context, o *object) {
	var file archive.Object
	table := ""
	if o.poison != nil {
		file = r.location.PoisonObject(o.poison)
	} else {
		file, table = r.location.BatchObject(o.kind, o.newest, &o.blocks), o.kind.Schema.Schema().Table()
	}
	o.blocks = archive.Blocks{}
	ctx, end := r.tel.startUpload(ctx, table, o, len(file.Data))
	err := r.put(ctx, table, file)
	if end(err); err != nil {
		return
	}
	for _, stored := range o.stored {
		stored()
	}
	if o.poison != nil {
		r.cfg.Logger.WarnContext(ctx, "kept poison", "messages", len(o.stored), "object", r.location.URL(file.Name), "reason", o.reason)
	} else {
		r.cfg.Logger.DebugContext(ctx, "stored an object", "events", len(o.stored), "object", r.location.URL(file.Name))
	}
}

func (r *roller) put(ctx context.Context, table string, file archive.Object) error {
	for {
		err := r.location.Put(ctx, r.cfg.Storage, file)
		if err == nil {
			r.storageOutage.Succeeded(ctx)
			return nil
		}
		r.tel.failed(ctx, table, err)
		if errors.Is(err, archive.ErrNoBucket) {
			r.fail(err)
			return err
		}
		if r.storageOutage.Wait(ctx, err) != nil {
			return err
		}
	}
}
