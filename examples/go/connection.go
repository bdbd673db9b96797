package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"os"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
)

// connect returns a connection that retries unary calls.
func connect() (*grpc.ClientConn, error) {
	serviceConfig, err := os.ReadFile("../service-config.json")
	if err != nil {
		return nil, err
	}
	reconnects := backoff.DefaultConfig
	reconnects.MaxDelay = 2 * time.Second
	return grpc.NewClient(cmp.Or(os.Getenv("GANTRY_SERVER"), "127.0.0.1:7440"),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultServiceConfig(string(serviceConfig)),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnects, MinConnectTimeout: 10 * time.Second}),
		// Keepalive notices a connection that has gone silent.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second}))
}

// isPassing says whether a call that failed is worth repeating. A proxy's reset shows as Internal.
func isPassing(err error) bool {
	passing := []codes.Code{codes.Unavailable, codes.ResourceExhausted, codes.Internal, codes.DeadlineExceeded}
	return slices.Contains(passing, status.Code(err))
}

// pauseToReconnect returns false if a stream that ended with err is not to be opened again.
func pauseToReconnect(stop context.Context, err error) bool {
	if stop.Err() == nil && isPassing(err) {
		log.Println("reconnecting:", err)
		time.Sleep(time.Second)
		return stop.Err() == nil
	}
	return false
}

// settle goes on repeating a failed call in the background, since the broker renews a lease until it is settled.
func settle[Request, Response any](call func(context.Context, Request, ...grpc.CallOption) (Response, error), request Request) {
	if _, err := call(context.Background(), request); err != nil {
		log.Println("could not settle:", err)
		if isPassing(err) {
			time.AfterFunc(time.Second, func() { settle(call, request) })
		}
	}
}

// describe makes an error fit a protobuf string, even if it quotes a large or binary body.
func describe(err error) string {
	return strings.ToValidUTF8(fmt.Sprintf("%.1000s", err), "?")
}
