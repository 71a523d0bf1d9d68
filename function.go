// Package spez registers the archiver as a Cloud Run function, which Google's
// build looks for in a module's root package. It exports nothing: the libraries
// are the packages poller, queue, consumer, archiver and speztest.
//
// The function's entry point is "archiver". It takes a Pub/Sub CloudEvent and
// stores the event in the archive that the variable BUCKET_NAME names.
package spez

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"sync"
	"time"

	pubsub "cloud.google.com/go/pubsub/v2/apiv1"
	"cloud.google.com/go/storage"
	"github.com/GoogleCloudPlatform/functions-framework-go/functions"
	cloudevents "github.com/cloudevents/sdk-go/v2/event"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/archive"
	"github.com/spez/spez/internal/cache"
	"github.com/spez/spez/schemastore/pubsubschemas"
)

func init() {
	f := &function{log: slog.New(slog.NewJSONHandler(os.Stderr, &slog.HandlerOptions{ReplaceAttr: cloudLoggingKeys}))}
	functions.CloudEvent("archiver", f.archive)
}

// callTimeout is well within the trigger's ack deadline.
const callTimeout = 4 * time.Minute

// function keeps its clients and schemas from one call to the next.
type function struct {
	log *slog.Logger

	mu       sync.Mutex
	location archive.Location
	storage  *storage.Client
	schemas  *pubsub.SchemaClient                  // set last; these fields never change after that
	encoders cache.Cache[string, *archive.Encoder] // by project
}

// published is the data of a Pub/Sub CloudEvent.
type published struct {
	Subscription string `json:"subscription"`
	Message      struct {
		ID         string            `json:"messageId"`
		Attributes map[string]string `json:"attributes"`
		Data       []byte            `json:"data"`
	} `json:"message"`
}

// archive returns nil, which acks the message, only once that is stored.
func (f *function) archive(ctx context.Context, ce cloudevents.Event) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var p published
	if json.Unmarshal(ce.Data(), &p) != nil || len(p.Message.Data)+len(p.Message.Attributes) == 0 {
		return errors.New("the request holds no Pub/Sub message: trigger this function with google.cloud.pubsub.topic.v1.messagePublished")
	}
	if err := f.open(ctx); err != nil {
		return err
	}
	encoder, err := f.encoderFor(ce.Source())
	if err != nil {
		return err
	}
	record, err := encoder.Encode(ctx, nil, p.Message.Attributes, p.Message.Data)
	if err == nil {
		return f.location.Put(ctx, f.storage, f.location.EventObject(record))
	}
	if _, poison := errors.AsType[*archive.PoisonError](err); poison {
		return f.keep(ctx, p, err)
	}
	if errors.Is(err, event.ErrNewerVersion) {
		// A retry succeeds after an upgrade, but the trigger may give up before one.
		return errors.Join(err, f.keep(ctx, p, err))
	}
	return err
}

// keep stores a message as poison.
func (f *function) keep(ctx context.Context, p published, reason error) error {
	object := f.location.PoisonObject(archive.Poison{
		Source: p.Subscription, MessageID: p.Message.ID, Reason: reason.Error(), Attributes: p.Message.Attributes, Data: p.Message.Data,
	}.Line())
	if err := f.location.Put(ctx, f.storage, object); err != nil {
		return err
	}
	f.log.WarnContext(ctx, "kept poison", "messages", 1, "object", f.location.URL(object.Name), "reason", reason)
	return nil
}

var topicProject = regexp.MustCompile(`projects/([^/]+)/topics/`)

// encoderFor returns the encoder for the events of a trigger.
func (f *function) encoderFor(source string) (*archive.Encoder, error) {
	project := cmp.Or(os.Getenv("SPEZ_PROJECT_ID"), os.Getenv("GOOGLE_CLOUD_PROJECT"))
	if match := topicProject.FindStringSubmatch(source); project == "" && match != nil {
		project = match[1]
	}
	if project == "" {
		return nil, errors.New("set GOOGLE_CLOUD_PROJECT to the project that holds the events' schemas")
	}
	encoder := f.encoders.Get(project)
	if encoder == nil {
		encoder = archive.NewEncoder(pubsubschemas.New(f.schemas, project))
		f.encoders.Put(project, encoder, 1<<20)
	}
	return encoder, nil
}

// open makes the clients on first use, and tries again after a failure.
func (f *function) open(ctx context.Context) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.schemas != nil {
		return nil
	}
	if f.location, err = archive.ParseLocation(cmp.Or(os.Getenv("SPEZ_BUCKET_NAME"), os.Getenv("BUCKET_NAME"))); err != nil {
		return fmt.Errorf("BUCKET_NAME: %w", err)
	}
	ctx = context.WithoutCancel(ctx) // the clients outlive this call
	if f.storage == nil {
		if f.storage, err = storage.NewClient(ctx); err != nil {
			return fmt.Errorf("connect to Cloud Storage: %w", err)
		}
	}
	if f.schemas, err = pubsub.NewSchemaClient(ctx); err != nil {
		return fmt.Errorf("connect to Pub/Sub: %w", err)
	}
	return nil
}

// cloudLoggingKeys renames slog's keys to those that Cloud Logging reads.
func cloudLoggingKeys(_ []string, a slog.Attr) slog.Attr {
	switch a.Key {
	case slog.LevelKey:
		return slog.String("severity", "WARNING") // the function logs nothing else
	case slog.MessageKey:
		a.Key = "message"
	}
	return a
}
