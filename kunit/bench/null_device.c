// SPDX-License-Identifier: GPL-2.0

#include <linux/module.h>
#include <linux/netdevice.h>
#include <rdma/iw_cm.h>

#include "null_device.h"

#define CQ_SIZE (2 * NULL_QUEUE)

struct null_device {
	struct ib_device ib;
	const struct null_profile *profile;
	struct net_device *loopback;
	u32 keys;
};

struct null_pd {
	struct ib_pd ib;
};

struct null_cq {
	struct ib_cq ib;
	bool armed;
	u32 head, tail;
	struct {
		struct ib_cqe *cqe;
		enum ib_wc_opcode opcode;
		u32 len;
	} ring[CQ_SIZE];
};

#define to_cq(cq) container_of(cq, struct null_cq, ib)
#define to_qp(qp) container_of(qp, struct null_qp, ib)

static struct null_device *to_null(struct ib_device *dev)
{
	return container_of(dev, struct null_device, ib);
}

static int query_device(struct ib_device *dev, struct ib_device_attr *attr, struct ib_udata *udata)
{
	const struct null_profile *profile = to_null(dev)->profile;

	attr->device_cap_flags = IB_DEVICE_MEM_MGT_EXTENSIONS;
	attr->kernel_cap_flags = IBK_LOCAL_DMA_LKEY;
	attr->max_qp_wr = SZ_32K;
	attr->max_send_sge = profile->max_send_sge;
	attr->max_sge_rd = profile->max_sge_rd;
	attr->max_sgl_rd = profile->max_sgl_rd;
	attr->max_fast_reg_page_list_len = profile->mr_depth;
	if (to_null(dev)->loopback) {
		attr->max_qp_wr = NULL_QUEUE;
		attr->max_cqe = CQ_SIZE;
		attr->max_mr = SZ_1K;
		attr->max_recv_sge = 4;
		attr->max_qp_rd_atom = 16;
		attr->max_qp_init_rd_atom = 16;
	}
	return 0;
}

static int query_port(struct ib_device *dev, u32 port, struct ib_port_attr *attr)
{
	attr->state = IB_PORT_ACTIVE;
	attr->gid_tbl_len = 1;
	attr->max_msg_sz = SZ_1G;
	return 0;
}

static int query_gid(struct ib_device *dev, u32 port, int index, union ib_gid *gid)
{
	memset(gid, 0, sizeof(*gid));
	if (to_null(dev)->loopback)
		memcpy(gid, to_null(dev)->loopback->dev_addr, ETH_ALEN);
	return 0;
}

static int get_port_immutable(struct ib_device *dev, u32 port, struct ib_port_immutable *immutable)
{
	immutable->gid_tbl_len = 1;
	immutable->core_cap_flags = to_null(dev)->profile->iwarp ? RDMA_CORE_PORT_IWARP :
		RDMA_CORE_CAP_PROT_ROCE_UDP_ENCAP | RDMA_CORE_CAP_ETH_AH;
	return 0;
}

static enum rdma_link_layer get_link_layer(struct ib_device *dev, u32 port)
{
	return IB_LINK_LAYER_ETHERNET;
}

static int pd_nothing(struct ib_pd *pd, struct ib_udata *udata)
{
	return 0;
}

static int create_cq(struct ib_cq *cq, const struct ib_cq_init_attr *attr,
		     struct uverbs_attr_bundle *attrs)
{
	return 0;
}

static int destroy_cq(struct ib_cq *cq, struct ib_udata *udata)
{
	return 0;
}

static int create_qp(struct ib_qp *qp, struct ib_qp_init_attr *attr, struct ib_udata *udata)
{
	qp->qp_num = 2;
	return 0;
}

static int destroy_qp(struct ib_qp *qp, struct ib_udata *udata)
{
	return 0;
}

static int post_send(struct ib_qp *qp, const struct ib_send_wr *wr, const struct ib_send_wr **bad)
{
	to_qp(qp)->last_chain = wr;
	return 0;
}

static struct ib_mr *alloc_mr(struct ib_pd *pd, enum ib_mr_type type, u32 depth)
{
	struct null_mr *mr = kzalloc(struct_size(mr, page, depth), GFP_KERNEL);

	if (!mr)
		return ERR_PTR(-ENOMEM);
	mr->depth = depth;
	mr->ib.lkey = ++to_null(pd->device)->keys << 8;
	mr->ib.rkey = mr->ib.lkey;
	return &mr->ib;
}

static int dereg_mr(struct ib_mr *mr, struct ib_udata *udata)
{
	kfree(container_of(mr, struct null_mr, ib));
	return 0;
}

static int set_page(struct ib_mr *ib, u64 addr)
{
	struct null_mr *mr = container_of(ib, struct null_mr, ib);

	if (mr->pages == mr->depth)
		return -ENOMEM;
	mr->page[mr->pages++] = addr;
	return 0;
}

static int map_mr_sg(struct ib_mr *mr, struct scatterlist *sg, int nents, unsigned int *offset)
{
	container_of(mr, struct null_mr, ib)->pages = 0;
	return ib_sg_to_pages(mr, sg, nents, offset, set_page);
}

/* These lack some mandatory operations, so no consumer takes the device for a real one. */
static const struct ib_device_ops ops = {
	.query_device = query_device,
	.query_port = query_port,
	.query_gid = query_gid,
	.get_port_immutable = get_port_immutable,
	.get_link_layer = get_link_layer,
	.alloc_pd = pd_nothing,
	.dealloc_pd = pd_nothing,
	.create_cq = create_cq,
	.destroy_cq = destroy_cq,
	.create_qp = create_qp,
	.destroy_qp = destroy_qp,
	.post_send = post_send,
	.alloc_mr = alloc_mr,
	.dereg_mr = dereg_mr,
	.map_mr_sg = map_mr_sg,
	INIT_RDMA_OBJ_SIZE(ib_pd, null_pd, ib),
	INIT_RDMA_OBJ_SIZE(ib_cq, null_cq, ib),
	INIT_RDMA_OBJ_SIZE(ib_qp, null_qp, ib),
};

/* The loopback serves one listener and one connection at a time, and checks nothing. */

/* Guards the rings. */
static DEFINE_SPINLOCK(lock);
static struct iw_cm_id *listener, *active;
/* By QP number, in turn. */
static struct null_qp *qps[2];
static u32 last_qp;

static int create_numbered_qp(struct ib_qp *qp, struct ib_qp_init_attr *attr,
			      struct ib_udata *udata)
{
	qp->qp_num = ++last_qp + 1;
	qps[qp->qp_num % 2] = to_qp(qp);
	return 0;
}

static void complete_request(struct ib_cq *ib, struct ib_cqe *cqe, enum ib_wc_opcode op, u32 len)
{
	struct null_cq *cq = to_cq(ib);
	u32 at = cq->tail++ % CQ_SIZE;

	cq->ring[at].cqe = cqe;
	cq->ring[at].opcode = op;
	cq->ring[at].len = len;
	if (cq->armed) {
		cq->armed = false;
		ib->comp_handler(ib, ib->cq_context);
	}
}

static int poll_cq(struct ib_cq *ib, int most, struct ib_wc *wc)
{
	struct null_cq *cq = to_cq(ib);
	int count;

	guard(spinlock_irqsave)(&lock);
	for (count = 0; count < most && cq->head != cq->tail; count++) {
		u32 at = cq->head++ % CQ_SIZE;

		wc[count] = (struct ib_wc){
			.wr_cqe = cq->ring[at].cqe,
			.opcode = cq->ring[at].opcode,
			.byte_len = cq->ring[at].len,
		};
	}
	return count;
}

static int req_notify_cq(struct ib_cq *ib, enum ib_cq_notify_flags flags)
{
	struct null_cq *cq = to_cq(ib);

	guard(spinlock_irqsave)(&lock);
	cq->armed = true;
	return cq->head != cq->tail;
}

static int modify_qp(struct ib_qp *qp, struct ib_qp_attr *attr, int mask, struct ib_udata *udata)
{
	return 0;
}

static int query_qp(struct ib_qp *qp, struct ib_qp_attr *attr, int mask,
		    struct ib_qp_init_attr *init)
{
	return -EOPNOTSUPP;
}

static void qp_nothing(struct ib_qp *qp)
{
}

static int complete_sends(struct ib_qp *qp, const struct ib_send_wr *wr,
			  const struct ib_send_wr **bad)
{
	struct null_qp *peer = to_qp(qp)->peer;

	guard(spinlock_irqsave)(&lock);
	for (; wr; wr = wr->next) {
		if (wr->opcode == IB_WR_SEND)
			complete_request(peer->ib.recv_cq,
					 peer->receives[peer->head++ % NULL_QUEUE], IB_WC_RECV,
					 wr->sg_list->length);
		if (wr->send_flags & IB_SEND_SIGNALED)
			complete_request(qp->send_cq, wr->wr_cqe, IB_WC_SEND, 0);
	}
	return 0;
}

static int post_recv(struct ib_qp *ib, const struct ib_recv_wr *wr, const struct ib_recv_wr **bad)
{
	struct null_qp *qp = to_qp(ib);

	guard(spinlock_irqsave)(&lock);
	qp->receives[qp->tail++ % NULL_QUEUE] = wr->wr_cqe;
	return 0;
}

static struct ib_mr *get_dma_mr(struct ib_pd *pd, int access)
{
	return ERR_PTR(-EOPNOTSUPP);
}

static struct ib_mr *reg_user_mr(struct ib_pd *pd, u64 start, u64 len, u64 iova, int access,
				 struct ib_dmah *dmah, struct ib_udata *udata)
{
	return ERR_PTR(-EOPNOTSUPP);
}

static struct ib_qp *get_qp(struct ib_device *dev, int number)
{
	return &qps[number % 2]->ib;
}

static int report(struct iw_cm_id *to, enum iw_cm_event_type type)
{
	struct iw_cm_event event = { .event = type, .ird = 16, .ord = 16 };

	event.local_addr = to == active ? active->local_addr : active->remote_addr;
	event.remote_addr = to == active ? active->remote_addr : active->local_addr;
	return to->event_handler(to, &event);
}

static int create_listen(struct iw_cm_id *id, int backlog)
{
	listener = id;
	return 0;
}

static int destroy_listen(struct iw_cm_id *id)
{
	return 0;
}

static int connect_to_listener(struct iw_cm_id *id, struct iw_cm_conn_param *param)
{
	active = id;
	return report(listener, IW_CM_EVENT_CONNECT_REQUEST);
}

static int accept_request(struct iw_cm_id *id, struct iw_cm_conn_param *param)
{
	qps[0]->peer = qps[1];
	qps[1]->peer = qps[0];
	return report(id, IW_CM_EVENT_ESTABLISHED) ?: report(active, IW_CM_EVENT_CONNECT_REPLY);
}

static int reject_request(struct iw_cm_id *id, const void *data, u8 len)
{
	return 0;
}

static const struct ib_device_ops loopback_ops = {
	.poll_cq = poll_cq,
	.req_notify_cq = req_notify_cq,
	.create_qp = create_numbered_qp,
	.modify_qp = modify_qp,
	.query_qp = query_qp,
	.drain_sq = qp_nothing,
	.drain_rq = qp_nothing,
	.post_send = complete_sends,
	.post_recv = post_recv,
	.get_dma_mr = get_dma_mr,
	.reg_user_mr = reg_user_mr,
	.iw_get_qp = get_qp,
	.iw_add_ref = qp_nothing,
	.iw_rem_ref = qp_nothing,
	.iw_create_listen = create_listen,
	.iw_destroy_listen = destroy_listen,
	.iw_connect = connect_to_listener,
	.iw_accept = accept_request,
	.iw_reject = reject_request,
};

static struct ib_device *create(const struct null_profile *profile, struct net_device *loopback,
				struct device *dma)
{
	struct null_device *dev = ib_alloc_device(null_device, ib);
	int ret = 0;

	if (!dev)
		return ERR_PTR(-ENOMEM);
	dev->profile = profile;
	dev->loopback = loopback;
	dev->ib.phys_port_cnt = 1;
	dev->ib.num_comp_vectors = 1;
	dev->ib.node_type = profile->iwarp ? RDMA_NODE_RNIC : RDMA_NODE_IB_CA;
	dev->ib.iw_driver_flags = IW_F_NO_PORT_MAP;
	/* An operation that is set first stays. */
	if (loopback)
		ib_set_device_ops(&dev->ib, &loopback_ops);
	ib_set_device_ops(&dev->ib, &ops);
	/* ib_core takes an iWARP port's state from a netdev. */
	if (profile->iwarp)
		ret = ib_device_set_netdev(&dev->ib, loopback ?: init_net.loopback_dev, 1);
	ret = ret ?: ib_register_device(&dev->ib, "null%d", dma);
	if (ret) {
		ib_dealloc_device(&dev->ib);
		return ERR_PTR(ret);
	}
	return &dev->ib;
}

struct ib_device *null_device_create(const struct null_profile *profile, struct device *dma)
{
	return create(profile, NULL, dma);
}
EXPORT_SYMBOL_GPL(null_device_create);

struct ib_device *null_device_create_loopback(struct net_device *netdev, struct device *dma)
{
	static const struct null_profile profile = { "loopback", true, 4, 1, 0, 256 };

	return create(&profile, netdev, dma);
}
EXPORT_SYMBOL_GPL(null_device_create_loopback);

void null_device_destroy(struct ib_device *dev)
{
	ib_unregister_device(dev);
	ib_dealloc_device(dev);
}
EXPORT_SYMBOL_GPL(null_device_destroy);

MODULE_DESCRIPTION("A verbs device that moves no byte, for the benchmarks of rdma_rw_rs");
MODULE_LICENSE("GPL");
