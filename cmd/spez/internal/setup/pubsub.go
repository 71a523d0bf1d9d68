package setup

import (
	"context"
	"fmt"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// topic takes a full name.
func (p *planner) topic(name string) Step {
	return Step{
		What:     "topic " + name,
		Commands: []string{Command("gcloud", "pubsub", "topics", "create", name)},
		Apply: func(ctx context.Context) error {
			client, err := p.Clients.PubSub()
			if err != nil {
				return err
			}
			_, err = client.TopicAdminClient.CreateTopic(ctx, &pubsubpb.Topic{Name: name})
			switch status.Code(err) {
			case codes.AlreadyExists:
				return nil
			case codes.PermissionDenied:
				if _, missing := client.TopicAdminClient.GetTopic(ctx, &pubsubpb.GetTopicRequest{Topic: name}); missing == nil {
					return nil
				}
				return fmt.Errorf("creating a topic needs roles/pubsub.editor: %w", err)
			}
			return err
		},
	}
}
