// SPDX-License-Identifier: GPL-2.0
/*
 * What safe.rs measures, in C on raw verbs. Its buffers are mapped once and it takes no lock. As
 * there, one thread plays both ends, CQs are polled on a workqueue, and waits have a time-out.
 *
 * The loopback device stays afterwards, at the address of strict-net.
 */

#include <linux/inet.h>
#include <linux/module.h>
#include <linux/platform_device.h>
#include <rdma/rdma_cm.h>

#include "null_device.h"

#define MESSAGE 64
#define RING 16
#define IN_FLIGHT 8
#define BATCH 200
#define TIMEOUT (60 * HZ)

struct message {
	struct ib_sge sge;
	u8 bytes[MESSAGE] ____cacheline_aligned;
};

struct end {
	struct rdma_cm_id *id;
	struct ib_pd *pd;
	struct ib_cq *cq;
	struct ib_mr *mr;
	struct ib_cqe sent_cqe, received_cqe, done_cqe;
	struct completion event, received, done;
	u32 next_send, next_receive;
	struct message sends[RING], receives[RING];
};

static struct ib_device *device;
static struct end *active, *passive;
static struct scatterlist page;

static void on_sent(struct ib_cq *cq, struct ib_wc *wc)
{
}

static void on_received(struct ib_cq *cq, struct ib_wc *wc)
{
	complete(&container_of(wc->wr_cqe, struct end, received_cqe)->received);
}

static void on_done(struct ib_cq *cq, struct ib_wc *wc)
{
	complete(&container_of(wc->wr_cqe, struct end, done_cqe)->done);
}

static int await(struct completion *completion)
{
	return wait_for_completion_interruptible_timeout(completion, TIMEOUT) > 0 ? 0 : -ETIMEDOUT;
}

static int post_receive(struct end *end, struct message *message)
{
	struct ib_recv_wr wr = {
		.wr_cqe = &end->received_cqe, .sg_list = &message->sge, .num_sge = 1,
	};

	ib_dma_sync_single_for_device(device, message->sge.addr, MESSAGE, DMA_FROM_DEVICE);
	return ib_post_recv(end->id->qp, &wr, NULL);
}

static int send_message(struct end *end, struct ib_send_wr *ahead)
{
	static u8 bytes[MESSAGE];
	struct message *message = &end->sends[end->next_send++ % RING];
	struct ib_send_wr wr = {
		.wr_cqe = &end->sent_cqe, .sg_list = &message->sge, .num_sge = 1,
		.opcode = IB_WR_SEND, .send_flags = IB_SEND_SIGNALED,
	};

	ib_dma_sync_single_for_cpu(device, message->sge.addr, MESSAGE, DMA_TO_DEVICE);
	memcpy(message->bytes, bytes, MESSAGE);
	ib_dma_sync_single_for_device(device, message->sge.addr, MESSAGE, DMA_TO_DEVICE);
	if (ahead)
		ahead->next = &wr;
	return ib_post_send(end->id->qp, ahead ?: &wr, NULL);
}

/* It reads the message where it is, so it copies nothing. */
static int receive_message(struct end *end)
{
	struct message *message = &end->receives[end->next_receive++ % RING];
	int ret = await(&end->received);

	ib_dma_sync_single_for_cpu(device, message->sge.addr, MESSAGE, DMA_FROM_DEVICE);
	return ret ?: post_receive(end, message);
}

static int messages(void)
{
	int ret = 0;

	for (int i = 0; i < IN_FLIGHT; i++)
		ret = ret ?: send_message(active, NULL);
	for (int i = 0; i < IN_FLIGHT; i++)
		ret = ret ?: receive_message(passive);
	return ret;
}

static int round_trip(void)
{
	return send_message(active, NULL) ?: receive_message(passive) ?:
	       send_message(passive, NULL) ?: receive_message(active);
}

static int prepare_registration(struct ib_reg_wr *wr)
{
	struct ib_mr *mr = active->mr;

	if (!ib_dma_map_sg(device, &page, 1, DMA_FROM_DEVICE) ||
	    ib_map_mr_sg(mr, &page, 1, NULL, PAGE_SIZE) != 1)
		return -EIO;
	ib_update_fast_reg_key(mr, ib_inc_rkey(mr->rkey));
	*wr = (struct ib_reg_wr){
		.wr.opcode = IB_WR_REG_MR, .mr = mr, .key = mr->rkey,
		.access = IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE,
	};
	return 0;
}

static int post_and_unmap(struct ib_send_wr *first, struct ib_send_wr *last)
{
	int ret;

	last->wr_cqe = &active->done_cqe;
	last->send_flags = IB_SEND_SIGNALED;
	last->ex.invalidate_rkey = active->mr->rkey;
	ret = ib_post_send(active->id->qp, first, NULL) ?: await(&active->done);
	ib_dma_unmap_sg(device, &page, 1, DMA_FROM_DEVICE);
	return ret;
}

static int registration(void)
{
	struct ib_send_wr invalidate = { .opcode = IB_WR_LOCAL_INV };
	struct ib_reg_wr reg;

	return prepare_registration(&reg) ?: send_message(active, &reg.wr) ?:
	       receive_message(passive) ?: post_and_unmap(&invalidate, &invalidate);
}

static int read_page(void)
{
	struct ib_sge sge;
	struct ib_rdma_wr read = {
		.wr = { .opcode = IB_WR_RDMA_READ_WITH_INV, .sg_list = &sge, .num_sge = 1 },
	};
	struct ib_reg_wr reg;
	int ret = prepare_registration(&reg);

	sge = (struct ib_sge){ active->mr->iova, SZ_4K, active->mr->lkey };
	reg.wr.next = &read.wr;
	return ret ?: post_and_unmap(&reg.wr, &read.wr);
}

/* The least of several batches, since a timer can interrupt one. */
static int measure(const char *name, int (*step)(void), u32 per_step)
{
	u64 least = U64_MAX;
	int ret = 0;

	for (int batch = 0; batch < 5; batch++) {
		u64 start = ktime_get_ns();

		for (int i = 0; i < BATCH; i++)
			ret = ret ?: step();
		least = min(least, ktime_get_ns() - start);
	}
	if (!ret)
		pr_info("bench: c %s %llu\n", name, div_u64(least, BATCH * per_step));
	return ret;
}

static int on_event(struct rdma_cm_id *id, struct rdma_cm_event *event)
{
	struct end *end = id->context;

	end->id = id;
	complete(&end->event);
	return 0;
}

static struct end *new_end(void)
{
	struct end *end = kzalloc_obj(*end);

	if (end) {
		end->sent_cqe.done = on_sent;
		end->received_cqe.done = on_received;
		end->done_cqe.done = on_done;
		init_completion(&end->event);
		init_completion(&end->received);
		init_completion(&end->done);
	}
	return end;
}

static int map_message(struct message *message, enum dma_data_direction dir)
{
	message->sge.addr = ib_dma_map_single(device, message->bytes, MESSAGE, dir);
	message->sge.length = MESSAGE;
	return ib_dma_mapping_error(device, message->sge.addr);
}

static int create_queues(struct end *end)
{
	struct ib_qp_init_attr attr = {
		.cap = { 128, RING, 1, 1 }, .sq_sig_type = IB_SIGNAL_REQ_WR, .qp_type = IB_QPT_RC,
	};
	int ret;

	end->pd = ib_alloc_pd(device, 0);
	end->cq = ib_alloc_cq_any(device, NULL, 128 + RING, IB_POLL_WORKQUEUE);
	if (IS_ERR(end->pd) || IS_ERR(end->cq))
		return -ENOMEM;
	attr.send_cq = end->cq;
	attr.recv_cq = end->cq;
	end->mr = ib_alloc_mr(end->pd, IB_MR_TYPE_MEM_REG, 256);
	ret = PTR_ERR_OR_ZERO(end->mr) ?: rdma_create_qp(end->id, end->pd, &attr);
	for (int i = 0; i < RING; i++)
		ret = ret ?: map_message(&end->sends[i], DMA_TO_DEVICE) ?:
		      map_message(&end->receives[i], DMA_FROM_DEVICE) ?:
		      post_receive(end, &end->receives[i]);
	return ret;
}

static int connect_ends(void)
{
	struct sockaddr_in address = { AF_INET, htons(4000), { in_aton("192.0.2.3") } };
	struct rdma_conn_param terms = { .responder_resources = 16, .initiator_depth = 16 };
	struct sockaddr *to = (struct sockaddr *)&address;
	struct rdma_cm_id *listener, *id;
	int ret;

	listener = rdma_create_id(&init_net, on_event, passive, RDMA_PS_TCP, IB_QPT_RC);
	id = rdma_create_id(&init_net, on_event, active, RDMA_PS_TCP, IB_QPT_RC);
	if (IS_ERR(listener) || IS_ERR(id))
		return -ENOMEM;
	ret = rdma_bind_addr(listener, to) ?: rdma_listen(listener, 1) ?:
	      rdma_resolve_addr(id, NULL, to, 1000) ?: await(&active->event) ?:
	      rdma_resolve_route(id, 1000) ?: await(&active->event) ?: create_queues(active) ?:
	      rdma_connect(id, &terms) ?: await(&passive->event) ?: create_queues(passive);
	if (ret)
		return ret;
	rdma_lock_handler(passive->id);
	ret = rdma_accept(passive->id, &terms);
	rdma_unlock_handler(passive->id);
	return ret ?: await(&active->event);
}

static int run(void)
{
	const struct platform_device_info info = { .name = KBUILD_MODNAME, .dma_mask = U64_MAX };
	struct net_device *netdev = dev_get_by_name(&init_net, "strict-net");
	void *bytes = kzalloc(SZ_4K, GFP_KERNEL);
	struct platform_device *platform;

	active = new_end();
	passive = new_end();
	platform = platform_device_register_full(&info);
	if (!netdev || !bytes || !active || !passive || IS_ERR(platform))
		return -ENODEV;
	/* As a driver does. Only then does the DMA API know what the device can do without. */
	if (dma_set_mask(&platform->dev, U64_MAX))
		return -EIO;
	sg_init_one(&page, bytes, SZ_4K);
	device = null_device_create_loopback(netdev, &platform->dev);
	return PTR_ERR_OR_ZERO(device) ?: connect_ends() ?:
	       measure("message", messages, IN_FLIGHT) ?: measure("round-trip", round_trip, 1) ?:
	       measure("registration", registration, 1) ?: measure("read", read_page, 1);
}

/* It frees nothing, so it loads even if it fails, and has no exit. Its guest has no other job. */
static int __init bench_init(void)
{
	int ret = run();

	if (ret)
		pr_err("the benchmark failed: %d\n", ret);
	return 0;
}
module_init(bench_init);

MODULE_DESCRIPTION("The cost of raw verbs, for the benchmarks of rdma_rw_rs");
MODULE_LICENSE("GPL");
