package archive

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"net/http"
	"strings"
	"time"

	"cloud.google.com/go/storage"
	"google.golang.org/api/googleapi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Object is ready to be stored. Its name stands for its events: whatever is
// already stored under that name holds the same ones.
type Object struct {
	Name        string
	ContentType string
	Data        []byte
}

// EventObject returns the container of one event, named by the event's id.
func (l Location) EventObject(r Record) Object {
	var blocks Blocks
	blocks.Add(r.Data)
	o := l.BatchObject(r.Kind, r.CommitTime, &blocks)
	o.Name = l.Folder(r.Schema.Schema().Table(), r.CommitTime) + hashName([]byte(r.ID)) + ".avro"
	return o
}

// BatchObject returns the container of a day's records, named by its content.
func (l Location) BatchObject(kind Kind, day time.Time, blocks *Blocks) Object {
	data := blocks.container(kind)
	return Object{Name: l.Folder(kind.Schema.Schema().Table(), day) + hashName(data) + ".avro", ContentType: "application/avro", Data: data}
}

// Poison is a message that could not be archived as an event, whole.
type Poison struct {
	Version    int               `json:"version"`
	Source     string            `json:"source"` // the subscription or queue
	MessageID  string            `json:"message_id"`
	Reason     string            `json:"reason"`
	Attributes map[string]string `json:"attributes"`
	Data       []byte            `json:"data_base64"`
}

// Line returns p as a line of JSON, for [Location.PoisonObject].
func (p Poison) Line() []byte {
	p.Version = version
	line, _ := json.Marshal(p) // strings and bytes always encode
	return append(line, '\n')
}

// PoisonObject returns the object that holds these lines, named by its content.
func (l Location) PoisonObject(lines []byte) Object {
	return Object{Name: l.Prefix + poisonFolder + hashName(lines) + ".jsonl", ContentType: "application/x-ndjson", Data: lines}
}

// ErrNoBucket reports that the archive's bucket does not exist.
var ErrNoBucket = errors.New("the bucket does not exist: spez setup creates it")

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Put makes one attempt to store o, and returns nil only if it is then durable.
// It never overwrites, so it needs only the right to create objects.
func (l Location) Put(ctx context.Context, client *storage.Client, o Object) error {
	// A minute, and time for the data at 256 KiB a second.
	ctx, cancel := context.WithTimeout(ctx, time.Minute+time.Duration(len(o.Data)>>18)*time.Second)
	defer cancel()
	w := client.Bucket(l.Bucket).Object(o.Name).If(storage.Conditions{DoesNotExist: true}).NewWriter(ctx)
	w.ContentType = o.ContentType
	w.ChunkSize = 0 // one request, with no second copy of the data
	// Sent ahead, the checksum makes Storage refuse data that was altered on the way.
	w.CRC32C, w.SendCRC32C = crc32.Checksum(o.Data, castagnoli), true
	_, _ = w.Write(o.Data) // Close returns the same error
	err := w.Close()
	if err == nil || alreadyStored(err) {
		return nil
	}
	return l.Explain("write to", "roles/storage.objectCreator", err)
}

// alreadyStored reports whether a write was refused because its object exists. An
// organization policy refuses with the same status, and at times the same reason,
// so only the message tells them apart. Any doubt counts as not stored.
func alreadyStored(err error) bool {
	message := status.Convert(err).Message()
	if e, ok := errors.AsType[*googleapi.Error](err); ok {
		message = e.Message
	}
	message = strings.ToLower(strings.ReplaceAll(message, "-", ""))
	switch HTTPStatus(err) {
	case http.StatusPreconditionFailed:
		// Over gRPC the text of an error begins with the name of its code.
		return strings.Contains(strings.ReplaceAll(message, "failedprecondition", ""), "precondition") && !strings.Contains(message, "constraint")
	case http.StatusForbidden: // an upload needs the right to delete only to replace an object
		return strings.Contains(message, "storage.objects.delete") && !strings.Contains(message, "storage.objects.create")
	}
	return false
}

// Explain adds the cause and the fix to an error of the Storage client.
func (l Location) Explain(action, role string, err error) error {
	switch code := HTTPStatus(err); {
	case code == http.StatusNotFound || errors.Is(err, storage.ErrBucketNotExist):
		return fmt.Errorf("%s %s: %w", action, l, ErrNoBucket)
	case code == http.StatusForbidden:
		return fmt.Errorf("%s %s, which needs %s: %w", action, l, role, err)
	}
	return fmt.Errorf("%s %s: %w", action, l, err)
}

// HTTPStatus returns the status with which Storage refused a call, or 0. It also knows
// the usual refusals of a client that speaks gRPC.
func HTTPStatus(err error) int {
	if e, ok := errors.AsType[*googleapi.Error](err); ok {
		return e.Code
	}
	return map[codes.Code]int{
		codes.NotFound: http.StatusNotFound, codes.PermissionDenied: http.StatusForbidden, codes.FailedPrecondition: http.StatusPreconditionFailed,
	}[status.Code(err)]
}
